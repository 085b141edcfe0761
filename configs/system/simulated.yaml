# The real scheduler and tree on virtual time, with a cost model in place of the model: docs/simulator.md.
defaults:
  - sglang
  - _self_

_target_: sglang_repro.runtime.simulation.engine.SimulatedEngine
name: simulated
hardware: this_machine  # or a10g, a100, l40s, h100, h200, b200, or a card's file
quantization: auto  # what the model's config.json says
kv_dtype: auto
ep: 1
step_tokens: null  # the engine's own on that card, as is the next
max_running: null
lockstep: true
