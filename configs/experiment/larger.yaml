# @package _global_
# The plain shapes on a model that is large enough to hide a peer's Python. llama.cpp would take an hour on the batches.
defaults:
  - common
  - override /model: smollm2-1.7b

time_cap: 600
quality: false
sweeps:
  shapes_larger:
    - ${lists.prefill} system=sglang,vllm,openvino system.dtype=bfloat16
    - ${lists.batch} system=sglang,vllm,openvino system.dtype=bfloat16
    - ${lists.stream} system=sglang,${lists.peers} system.dtype=bfloat16
