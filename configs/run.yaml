# The other settings and their defaults are in sglang_repro/harness/config.py.
defaults:
  - run_schema
  - command
  - workload: mmlu
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

out: runs/${now:%Y-%m-%d_%H-%M-%S_%f}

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
