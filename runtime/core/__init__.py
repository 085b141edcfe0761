"""The engine's core, which adds, steps and aborts requests; and around it the thread and the clocks."""
