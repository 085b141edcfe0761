# @package _global_
# Today's engines at their best, on the paper's workloads and four others.
defaults:
  - common

sweeps:
  peers:
    - workload=${lists.paper},${lists.others} system=sglang,vllm,llama_cpp
