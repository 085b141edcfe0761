# @package _global_
# The plain shapes on SmolLM2-1.7B, at 4 bits, with each system's quality. vLLM has no such mode here.
defaults:
  - common
  - override /model: smollm2-1.7b

time_cap: 600
lists:
  four: system.quantization=int4 system=sglang,llama_cpp,openvino
sweeps:
  larger_int4:
    - ${lists.prefill} ${lists.four} system.kv_tokens=5120 quality=false
    - ${lists.batch} ${lists.four} system.kv_tokens=5120 quality=false
  larger_int4_stream:
    - ${lists.stream} ${lists.four} system.kv_tokens=2048
