"""Runs a model's layers as one call into C++, since each return to Python costs time and needs the GIL.

`recording.py` lists what a forward pass does, `fusion.py` joins neighbours in that list, and `program.py`
hands it to the extension. `snapshot.py` tells when the recording no longer holds.
"""
