_target_: sglang_repro.workloads.skeleton_of_thought.build
scale: ${scale}
size: null
