"""Turns a log's files into requests."""
