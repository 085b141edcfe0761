_target_: sglang_repro.workloads.generative_agents.build
scale: ${scale}
size: null
