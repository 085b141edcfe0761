"""The language: its primitives, and the interpreter that runs them on a back end."""
