defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.libraries.Lmql
name: lmql
python: null
batch_size: 8
program_share: 0.125
