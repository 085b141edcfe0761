"""Commands that time one part of the engine."""
