# @package _global_
# Figure 5 on one GPU of 80 GB, with no weights or baseline to fetch: Llama-2-7B's shape, against our plain engine.
defaults:
  - common
  - override /model: llama-2-7b
  - _self_

device: cuda
scale: paper
time_cap: null
model:
  random_weights: true
sweeps:
  fig5_gpu:
    - workload=mmlu,json_decode,multi_turn_short,rag system=sglang,sglang_plain
    # Fewer programs than the paper's, since the plain engine computes every long prompt whole.
    - workload=hellaswag workload.size=64 system=sglang,sglang_plain
    - workload=react,skeleton_of_thought workload.size=32 system=sglang,sglang_plain
