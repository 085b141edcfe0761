defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.libraries.Transformers
name: transformers
python: null
batch_size: 8
program_share: 0.25
