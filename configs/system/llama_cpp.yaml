defaults:
  - /baseline@_here_
  - _self_

_target_: sglang_repro.baselines.llama_cpp.LlamaCpp
name: llama_cpp
binary: null
slots: null
options: {}
