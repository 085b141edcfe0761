_target_: sglang_repro.workloads.json_object.build
scale: ${scale}
size: null
