_target_: sglang_repro.workloads.self_consistency.build
scale: ${scale}
size: null
