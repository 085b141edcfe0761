"""Offers programs to a system: all at once, at a rate, or in a search for the highest rate."""
