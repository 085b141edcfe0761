# What every command has.
defaults:
  - system: sglang
  - model: smollm2-135m
  - _self_

seed: 0
device: auto

hydra:
  output_subdir: null
  run:
    dir: .
