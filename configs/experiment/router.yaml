# @package _global_
# The router, with two replicas where the paper had four. It is hit rates that count here, not time.
defaults:
  - common

sweeps:
  router:
    - workload=mmlu,multi_turn_short repeats=1
    - workload=mmlu,multi_turn_short repeats=1 system.replicas=2 system.router=prefix,round_robin
