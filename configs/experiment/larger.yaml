# @package _global_
# The plain shapes on a model that is large enough to hide a peer's Python. llama.cpp would take an hour on the batches.
defaults:
  - common
  - override /model: smollm2-1.7b

time_cap: 600
quality: false
lists:
  # Pools that just hold each load, so that all the engines fit in memory at once.
  batches_pool: system.kv_tokens=5120
  stream_pool: system.kv_tokens=1024
sweeps:
  shapes_larger:
    - ${lists.prefill} ${lists.batches_pool} ${lists.fastest}
    - ${lists.prefill} ${lists.batches_pool} system=vllm,openvino
    - ${lists.batch} ${lists.batches_pool} ${lists.fastest}
    - ${lists.batch} ${lists.batches_pool} system=vllm,openvino
    - ${lists.stream} ${lists.stream_pool} ${lists.fastest}
    - ${lists.stream} ${lists.stream_pool} system=${lists.peers}
