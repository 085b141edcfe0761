# Its branches are still concurrent, which separates caching from client parallelism.
defaults:
  - vllm
  - _self_

name: vllm_no_cache
prefix_cache: false
