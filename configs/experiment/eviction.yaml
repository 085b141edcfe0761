# @package _global_
# For researchers: eviction policy against pool size, beside a reference that knows the future. SIMULATED.
defaults:
  - common

sweeps:
  eviction:
    - workload=generative_agents workload.size=300 system=simulated system.hardware=a10g repeats=1 system.eviction=lru,lfu,fifo system.kv_tokens=600,900,1350,2000,4000
