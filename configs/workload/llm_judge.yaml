_target_: sglang_repro.workloads.llm_judge.build
scale: ${scale}
size: null
