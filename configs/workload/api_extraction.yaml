_target_: sglang_repro.workloads.api_extraction.build
scale: ${scale}
size: null
