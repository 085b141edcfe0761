_target_: sglang_repro.workloads.tree_of_thought.build
scale: ${scale}
size: null
