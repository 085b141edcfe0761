"""Ratios, intervals and capacities, from result files."""
