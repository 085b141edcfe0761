# @package _global_
# Figure 6: latency, against baselines set up as in the paper, wherever it has a bar for them, and against today's vLLM.
defaults:
  - common

sweeps:
  fig6:
    - workload=${lists.paper} mode=latency system.program_share=0.125 repeats=1 system=sglang,vllm_paper,vllm
    - workload=mmlu,${lists.libraries},json_decode mode=latency system.program_share=0.125 repeats=1 system=guidance_paper
    - workload=mmlu,${lists.libraries},hellaswag mode=latency system.program_share=0.125 repeats=1 system=lmql
