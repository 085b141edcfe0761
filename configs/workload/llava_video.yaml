# @package _global_
defaults:
  - override /model: smolvlm-256m

workload:
  _target_: sglang_repro.workloads.llava_video.build
  scale: ${scale}
  size: null
