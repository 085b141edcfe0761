defaults:
  - run_schema
  - command
  - workload: mmlu
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

mode: throughput  # latency: one program at a time; arrivals: a Poisson stream
rate: null        # of arrivals, in programs a second
scale: small      # or paper
repeats: 3
concurrency: 64
data:
  dir: null       # null is the Hub
  sample: false   # the synthetic sample, which is the same everywhere
frontend:
  parallel: true
  hint: true
  speculate: true
out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
resume: false     # keep the finished cells of the sweep in `out`
time_cap: null    # seconds of repeats for each measurement
profile: false    # write the engine's steps as a Perfetto trace
quality: true     # compare a system that is not exact with float32
target:           # of a sweep of rates
  seconds: null
  metric: latency_s.p95

hydra:
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}_${hydra.runtime.choices.workload}_${hydra.runtime.choices.system}
  callbacks:
    prepare_sweep:
      _target_: sglang_repro.run.PrepareSweep
  help:
    template: |
      usage: sglang-repro run [-m] KEY=VALUE...

      Measures a workload on a system. With -m, comma-separated values make a sweep.

      Examples:
        run workload=mmlu system=sglang           one measurement
        run -m system=sglang,vllm                 against another engine
        run -m system.cache=radix,none            with and without RadixAttention
        run -m +experiment=fig8c                  one of the paper's figures
        run workload=custom workload.path=my.py   a program of your own

      Common settings:
        workload.size=8                 the number of programs
        model.path=NAME_OR_FOLDER       a model that is not a preset
        mode=latency                    one program at a time; or mode=arrivals rate=2
        repeats=3 concurrency=64        how often, and how many programs at once
        data.sample=true                synthetic data, with nothing to download
        out=FOLDER                      where results go; resume=true continues a sweep there

      Choices:
      $APP_CONFIG_GROUPS
      To see every setting and its value, add --cfg job, as in: run system=vllm --cfg job
