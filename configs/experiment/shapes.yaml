# @package _global_
# Plain shapes, for the share of the machine's limit: prefill, batched decoding, and one stream.
defaults:
  - common

time_cap: 300
sweeps:
  shapes:
    - ${lists.prefill} system=sglang system.dtype=bfloat16,float32
    - ${lists.prefill} system=${lists.peers}
    - ${lists.batch} system=sglang system.dtype=bfloat16,float32
    - ${lists.batch} system=${lists.peers}
    - ${lists.stream} repeats=7 system=sglang system.dtype=bfloat16,float32
    - ${lists.stream} repeats=7 system=${lists.peers}
  shapes_int8:
    - ${lists.prefill} system=sglang,${lists.peers} system.quantization=int8
    - ${lists.batch} system=sglang,${lists.peers} system.quantization=int8
    - ${lists.stream} repeats=7 system=sglang,${lists.peers} system.quantization=int8
