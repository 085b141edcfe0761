"""Lays logged requests out as the tokens that a model would get."""
