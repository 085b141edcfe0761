_target_: sglang_repro.workloads.shared_prefix.build
size: 16
shared: 600
own: 40
output: 64
