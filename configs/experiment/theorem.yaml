# @package _global_
# Theorem 3.1: an offline batch, in a pool that holds little more than its longest request. SIMULATED.
defaults:
  - common

sweeps:
  theorem:
    - workload=mmlu system=simulated system.hardware=a10g repeats=1 system.kv_tokens=1024 system.schedule=lpm,fcfs,random
