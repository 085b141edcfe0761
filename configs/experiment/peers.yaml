# @package _global_
# Today's engines at their best, at 16 or 32 bits. Each is set against our engine at its own number of bits.
defaults:
  - common

sweeps:
  peers:
    - workload=${lists.paper},${lists.others} time_cap=300 system=sglang system.dtype=auto,bfloat16
    - workload=${lists.paper},${lists.others} time_cap=300 system=${lists.peers}
