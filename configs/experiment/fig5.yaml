# @package _global_
# Figure 5: throughput, against baselines set up as in the paper.
defaults:
  - common

sweeps:
  fig5:
    - workload=${lists.paper} system=sglang,vllm_paper,guidance_paper,lmql
