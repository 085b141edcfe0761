# @package _global_
# The plain shapes on a model that is large enough to hide a peer's Python. Each peer has a sweep of its own, and pools
# that just hold the load, so that the engines which take turns fit in 24 GB even in float32.
defaults:
  - common
  - override /model: smollm2-1.7b

time_cap: 600
quality: false
lists:
  large_prefill: ${lists.prefill} system.kv_tokens=5120 ${lists.fastest}
  large_batch: ${lists.batch} system.kv_tokens=5120 ${lists.fastest}
  large_stream: ${lists.stream} system.kv_tokens=1024 ${lists.fastest}
sweeps:
  larger_openvino:
    - ${lists.large_prefill} system=sglang,openvino
    - ${lists.large_batch} system=sglang,openvino
    - ${lists.large_stream} system=sglang,openvino
  larger_vllm:
    - ${lists.large_prefill} system=sglang,vllm
    - ${lists.large_batch} system=sglang,vllm
    - ${lists.large_stream} system=sglang,vllm
  # It takes minutes a round on the batches. It always runs at 16 bits, and so we do too.
  larger_llama_cpp:
    - ${lists.stream} system.kv_tokens=1024 system.dtype=bfloat16
    - ${lists.stream} system.kv_tokens=1024 system=llama_cpp
