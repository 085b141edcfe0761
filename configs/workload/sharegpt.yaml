_target_: sglang_repro.workloads.sharegpt.build
scale: ${scale}
size: null
