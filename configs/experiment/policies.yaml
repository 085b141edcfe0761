# @package _global_
# Every policy on agent and production traces, over pool sizes, against Belady's bound: docs/policies.md.
# SIMULATED. It needs data.dir. A class of yours joins by lists.my_eviction=module.Class or lists.my_schedule=.
defaults:
  - common

lists:
  my_eviction: lru
  my_schedule: lpm
  evictions: system.eviction=lru,lfu,fifo,slru,next_use,ttl,adaptive,belady,${lists.my_eviction}
  schedules: system.schedule=lpm,fcfs,random,las,fair_lpm,k_lpm,${lists.my_schedule}
  simulated: system=simulated system.hardware=a100 model=llama-3.1-8b model.random_weights=true scale=paper repeats=1 time_cap=null
  trace: workload=trace workload.timed=true workload.path=${data.dir}
  agents: workload=tool_agent workload.size=12 workload.tool_seconds=1 workload.user_seconds=5

sweeps:
  policies_eviction:
    - ${lists.simulated} ${lists.evictions} ${lists.agents} system.kv_tokens=8000,11000
    # A trace that is scaled down is also sped up, or the GPU would be idle.
    - ${lists.simulated} ${lists.evictions} ${lists.trace}/weka workload.shrink=64 workload.speed=60 system.kv_tokens=3000,8000
    - ${lists.simulated} ${lists.evictions} ${lists.trace}/lmcache workload.shrink=8 workload.speed=100 system.kv_tokens=1000,1300
    # Its first 400 seconds, at 2 tokens a block: pools of 1,000 and 4,000 blocks.
    - ${lists.simulated} ${lists.evictions} ${lists.trace}/mooncake workload.until=400 workload.shrink=256 workload.speed=40 system.kv_tokens=2000,8000
  policies_schedule:
    - ${lists.simulated} ${lists.schedules} ${lists.agents} system.kv_tokens=8000
