# Any other key is a parameter of the file's own, as in +workload.tone=polite. See docs/traffic.md.
_target_: sglang_repro.workloads.custom.build
path: ???
size: null
