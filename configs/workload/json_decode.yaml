_target_: sglang_repro.workloads.json_decode.build
scale: ${scale}
size: null
