# @package _global_
# Figure 7: Mixtral-8x7B on eight A10G.
# SIMULATED: the real scheduler and tree, with a cost model. Without a cache and with serial branches, it stands in for vLLM 0.2.5.
defaults:
  - common

sweeps:
  fig7:
    - workload=${lists.paper} system=simulated scale=paper repeats=1 time_cap=null model.random_weights=true model=mixtral-8x7b system.hardware=a10g system.tp=8
    - workload=${lists.paper} system=simulated scale=paper repeats=1 time_cap=null model.random_weights=true model=mixtral-8x7b system.hardware=a10g system.tp=8 system.cache=none frontend.parallel=false system.label=no_cache
