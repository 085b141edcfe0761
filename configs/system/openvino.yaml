defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.openvino.OpenVino
name: openvino
python: null
options: {}
