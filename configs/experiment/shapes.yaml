# @package _global_
# Plain shapes, for the share of the machine's limit: prefill, batched decoding, and one stream.
defaults:
  - common

sweeps:
  shapes:
    - workload=shared_prefix workload.size=32 workload.shared=600 workload.own=80 workload.output=1 system=sglang,vllm,llama_cpp
    - workload=shared_prefix workload.size=16 workload.shared=600 workload.own=40 workload.output=64 system=sglang,vllm,llama_cpp
    - workload=shared_prefix workload.size=1 workload.shared=0 workload.own=32 workload.output=64 system=sglang,vllm,llama_cpp
