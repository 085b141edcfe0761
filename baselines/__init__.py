"""Other systems, each the real thing in a process and an environment of its own."""
