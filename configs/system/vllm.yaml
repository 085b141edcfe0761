defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.vllm.Vllm
name: vllm
wheels: ${.build}
python: null
prefix_cache: true
options: {}
