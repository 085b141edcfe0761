defaults:
  - run_schema
  - workload: mmlu
  - system: sglang
  - model: smollm2-135m
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

mode: throughput  # or latency: one program at a time
scale: small      # or paper
repeats: 3
concurrency: 64
seed: 0
device: auto
data:
  dir: null       # null is the Hub
out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}_${hydra.runtime.choices.workload}_${hydra.runtime.choices.system}
  callbacks:
    refuse_used_folder:
      _target_: sglang_repro.run.RefuseUsedSweepFolder
  help:
    app_name: sglang-repro run
    template: |
      usage: sglang-repro run [-m] KEY=VALUE...

      Measures a workload on a system. With -m, a comma-separated value is a sweep.

      Groups, chosen as in workload=hellaswag:

      $APP_CONFIG_GROUPS
      Settings and their defaults, changed as in system.cache=none:

      $CONFIG
