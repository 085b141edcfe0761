# @package _global_
# Disaggregated against chunked prefill on four GPUs, under two targets: docs/parallel.md. SIMULATED. It needs data.dir.
defaults:
  - common

lists:
  simulated: system=simulated system.hardware=a100 model=llama-3.1-8b model.random_weights=true scale=paper repeats=1 time_cap=null
  load: ${lists.simulated} system.replicas=4 workload=trace workload.path=${data.dir}/mooncake workload.since=1800 workload.until=1880 workload.shrink=8 workload.timed=true workload.speed=5
  chunked: system.step_tokens=128,256,4096
  apart: system.step_tokens=4096 system.prefill_replicas=3 system.kv_link=25e9,1e9
  steady: ${lists.load} target.ttft=2 target.tpot=0.02
  prompt: ${lists.load} target.ttft=0.25 target.tpot=0.05

sweeps:
  disaggregation_tight_tpot:
    - ${lists.steady} ${lists.chunked}
    - ${lists.steady} ${lists.apart}
  disaggregation_tight_ttft:
    - ${lists.prompt} ${lists.chunked}
    - ${lists.prompt} ${lists.apart}
