_target_: sglang_repro.workloads.hellaswag.build
scale: ${scale}
size: null
