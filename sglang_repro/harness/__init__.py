"""Runs a workload on a system, and stores what was measured. Imports neither."""
