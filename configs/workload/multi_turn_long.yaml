_target_: sglang_repro.workloads.multi_turn.build
replies: long
scale: ${scale}
size: null
