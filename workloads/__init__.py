"""A module for each workload: data in, programs out, and a scorer."""
