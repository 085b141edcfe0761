# @package _global_
# Today's engines at 8 bits.
defaults:
  - common

sweeps:
  int8:
    - workload=${lists.paper} time_cap=300 system=sglang,${lists.peers} system.quantization=int8
