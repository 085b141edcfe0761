"""Runs Transformers' own class of an architecture, on our attention, KV pool, kernels and weight formats.

`survey.py` learns what the class needs, before any weights are fetched. `loading.py` reads those, and
`packing.py` hands them to our kernels. `plug.py` is what the class then calls, and `tracing.py` takes
Python out of its layers where it can. `model.py` joins these, and checks the outcome with `precision.py`.
"""
