"""Runs Transformers' own class of an architecture, on our attention, KV pool, kernels and weight formats.

`survey.py` learns what the class needs, before any weights are fetched. `packing.py` loads those and hands
its matrices to our kernels. `attention.py` is what the class calls to attend, and `model.py` joins them.
"""
