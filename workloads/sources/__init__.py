"""Data sets that more than one workload reads."""
