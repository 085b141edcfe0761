_target_: sglang_repro.workloads.react.build
scale: ${scale}
size: null
