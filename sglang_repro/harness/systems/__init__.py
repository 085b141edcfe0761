"""Starts the systems that are measured, and finds what they run on."""
