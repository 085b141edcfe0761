# @package _global_
# The plain shapes on SmolLM2-1.7B, at 8 bits. llama.cpp takes minutes a round on the batches, so it runs one stream.
defaults:
  - common
  - override /model: smollm2-1.7b

time_cap: 600
quality: false
lists:
  eight: system.quantization=int8
sweeps:
  larger_int8:
    - ${lists.prefill} ${lists.eight} system.kv_tokens=5120 system=sglang,vllm,openvino
    - ${lists.batch} ${lists.eight} system.kv_tokens=5120 system=sglang,vllm,openvino
  larger_int8_stream:
    - ${lists.stream} ${lists.eight} system.kv_tokens=1024 system=sglang,${lists.peers}
