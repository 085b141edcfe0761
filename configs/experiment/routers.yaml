# @package _global_
# Every router on three traces, near capacity: docs/parallel.md. SIMULATED. It needs data.dir.
# A class of yours joins by lists.my_router=module.Class.
defaults:
  - common

lists:
  my_router: prefix
  routers: system.router=prefix,least_prefill,kv_cost,cache_aware,session,power_of_two,round_robin,${lists.my_router}
  simulated: system=simulated system.hardware=a100 model=llama-3.1-8b model.random_weights=true scale=paper repeats=1 time_cap=null
  trace: ${lists.simulated} ${lists.routers} workload=trace workload.path=${data.dir}

sweeps:
  routers_mooncake:
    - ${lists.trace}/mooncake workload.since=1800 workload.until=2200 workload.shrink=8 workload.timed=true workload.speed=28 system.replicas=16 system.kv_tokens=62000
  routers_weka:
    - ${lists.trace}/weka workload.until=600 workload.shrink=16 passes=6 mode=arrivals rate=1.7 system.replicas=4 system.kv_tokens=31000
  routers_tau_bench:
    - ${lists.trace}/tau_bench workload.shrink=4 passes=5 mode=arrivals rate=14 system.replicas=8 system.kv_tokens=4000
