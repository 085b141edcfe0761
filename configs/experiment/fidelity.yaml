# @package _global_
# The simulator against real servers, by card, engine and model: docs/simulator.md. It needs data.dir.
study:
  _target_: sglang_repro.runtime.simulation.fidelity.publish
