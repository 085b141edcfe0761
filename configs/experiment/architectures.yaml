# @package _global_
# What the cache is worth to a dense, a windowed and a hybrid model: docs/engine.md.
# SIMULATED. It needs data.dir.
defaults:
  - common

lists:
  agents: workload=tool_agent workload.tool_seconds=1 workload.user_seconds=5 scale=paper repeats=1 time_cap=null
  simulated: ${lists.agents} system=simulated system.hardware=h200 model.random_weights=true
  pools: system.kv_tokens=16000,48000
  uncached: system.cache=none system.kv_tokens=256000

sweeps:
  architectures_dense:
    - ${lists.simulated} model=llama-3.1-8b ${lists.pools}
    - ${lists.simulated} model=llama-3.1-8b ${lists.uncached}
  # A checkpoint after every window keeps all keys.
  architectures_windowed:
    - ${lists.simulated} model=gemma-3-4b ${lists.pools} system.checkpoints=auto,1024
    - ${lists.simulated} model=gemma-3-4b ${lists.uncached}
  architectures_hybrid:
    - ${lists.simulated} model=qwen3.5-27b ${lists.pools},256000 system.checkpoints=auto,256
    - ${lists.simulated} model=qwen3.5-27b ${lists.uncached}
