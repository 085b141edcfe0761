_target_: sglang_repro.workloads.custom.build
path: ???
size: null
