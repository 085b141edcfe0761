"""Requests in flight: the sequences that each needs, and how their readings become its reply."""
