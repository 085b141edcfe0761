# @package _global_
# Today's engines at their best, at 16 or 32 bits. Each is set against our engine at its own number of bits.
# One of our two precisions is what `auto` means on this CPU.
defaults:
  - common

sweeps:
  peers:
    - workload=${lists.paper},${lists.others} time_cap=300 system=sglang system.dtype=bfloat16,float32
    - workload=${lists.paper},${lists.others} time_cap=300 system=${lists.peers}
