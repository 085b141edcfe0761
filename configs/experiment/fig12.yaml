# @package _global_
# Figure 12: Llama-2-70B on four A100.
# SIMULATED: the real scheduler and tree, with a cost model. Without a cache and with serial branches, it stands in for vLLM 0.2.5.
defaults:
  - common

sweeps:
  fig12:
    - workload=${lists.paper} system=simulated scale=paper repeats=1 time_cap=null model.random_weights=true model=llama-2-70b system.hardware=a100 system.tp=4
    - workload=${lists.paper} system=simulated scale=paper repeats=1 time_cap=null model.random_weights=true model=llama-2-70b system.hardware=a100 system.tp=4 system.cache=none frontend.parallel=false system.label=no_cache
