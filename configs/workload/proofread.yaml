_target_: sglang_repro.workloads.proofread.build
scale: ${scale}
size: null
