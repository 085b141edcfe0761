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
  help:
    template: |
      ${hydra.help.header}
      Groups, chosen as in model=smollm2-360m:

      $APP_CONFIG_GROUPS
      Settings and their defaults, changed as in system.cache=none:

      $CONFIG
