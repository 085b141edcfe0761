# @package _global_
# Figure 6: latency, against baselines set up as in the paper and against today's vLLM.
defaults:
  - common

sweeps:
  fig6:
    - workload=${lists.paper} mode=latency time_cap=30 system=sglang,vllm_paper,vllm,guidance_paper,lmql system.program_share=0.125
