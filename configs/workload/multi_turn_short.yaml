_target_: sglang_repro.workloads.multi_turn.build
replies: short
scale: ${scale}
size: null
