# @package _global_
# What it costs to run Transformers' class in the place of our own file: docs/models.md.
defaults:
  - common
  - override /model: smollm2-360m

time_cap: 300
quality: false
sweeps:
  model_impl:
    - ${lists.prefill} system=sglang system.model_impl=native,transformers
    - ${lists.prefill} system=vllm
    - ${lists.batch} system=sglang system.model_impl=native,transformers
    - ${lists.batch} system=vllm
