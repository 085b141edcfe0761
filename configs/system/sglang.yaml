# This project's own engine, in the harness's process. docs/engine.md describes the settings.
_target_: sglang_repro.runtime.engine.Engine
name: sglang
label: null
build: official  # for vLLM; here so that a sweep of both can set it
program_share: 1
model_path: ${model.path}
split_images: ${model.split_images}
random_weights: ${model.random_weights}
shape: ${model.shape}
device: ${device}
seed: ${seed}
cache: radix
schedule: lpm
eviction: lru
kernels: auto
kv_tokens: null
step_tokens: 512
tree_attention: true
jump_forward: true
jump_tokens: append
fsm_cache: true
lockstep: false
