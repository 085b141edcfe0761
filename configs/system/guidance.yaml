defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.libraries.Guidance
name: guidance
version: "0.3.1"
python: null
program_share: 0.25
