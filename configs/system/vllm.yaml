defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.vllm.Vllm
name: vllm
build: official
python: null
prefix_cache: true
