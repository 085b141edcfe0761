defaults:
  - run_schema
  - command
  - workload: mmlu
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

mode: throughput  # latency: one program at a time; arrivals: a stream at `rate`; search: the highest rate within `target`
rate: null        # of arrivals, in programs a second
burstiness: 1     # of arrivals: 1 is Poisson, and less is burstier
scale: small      # or paper
shuffle: false    # the order of the programs, by `seed`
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
target:
  ttft: null      # seconds that a request may take to its first token
  tpot: null      # and for each later one
  share: 0.9      # of requests that must meet both, for a rate to count as kept
  seconds: null   # a limit on `metric`
  metric: latency_s.p95
  rate: null      # programs a second that you need to serve, to count replicas
steady:           # under a target, a rate is kept up for at least this long, and this many programs; ten times that to confirm it
  seconds: 10
  programs: 100
price_per_hour: null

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
        mode=search target.ttft=1       the highest load that keeps to a target
        repeats=3 concurrency=64        how often, and how many programs at once
        data.sample=true                synthetic data, with nothing to download
        out=FOLDER                      where results go; resume=true continues a sweep there

      Choices:
      $APP_CONFIG_GROUPS
      To see every setting and its value, add --cfg job, as in: run system=vllm --cfg job
