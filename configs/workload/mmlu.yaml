_target_: sglang_repro.workloads.mmlu.build
scale: ${scale}
size: null
