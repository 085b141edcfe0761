# @package _global_
# Today's engines at their best, on the paper's workloads and two controls.
defaults:
  - common

sweeps:
  peers:
    - workload=${lists.paper},json_object,sharegpt system=sglang,vllm,llama_cpp
