_target_: sglang_repro.workloads.rag.build
scale: ${scale}
size: null
