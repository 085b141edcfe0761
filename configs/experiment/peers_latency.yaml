# @package _global_
# Today's engines at their best, on the four longest programs, one at a time. For the claim on latency.
defaults:
  - common

time_cap: 600
quality: false
sweeps:
  peers_latency:
    - workload=${lists.long} mode=latency workload.size=1 system=sglang system.dtype=bfloat16,float32
    - workload=${lists.long} mode=latency workload.size=1 system=${lists.peers}
