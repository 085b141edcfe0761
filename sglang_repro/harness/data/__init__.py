"""Workloads, and the data that they are made from."""
