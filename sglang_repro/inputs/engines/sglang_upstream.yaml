# SGLang 0.5's server with its defaults, from srt/server_args.py and srt/managers/schedule_policy.py.
rules:
  schedule: fcfs
  starvation_steps: null
  cache_prompts: computed
  admission: estimate
  prefill_first: true
  overtake_prefill: false
  step_tokens: 8192
  max_running: 4096
  tree_attention: false
  jump_forward: false
by_card:
  a10g: {step_tokens: 2048}
  l40s: {step_tokens: 4096}
  b200: {step_tokens: 16384}
# What it keeps for graphs and activations where mem_fraction_static is not given.
memory: {spare_mb: 1200, step_token_mb: 1.57}
overheads:  # Fitted by +experiment=fidelity.
  {step_us: 276, sequence_us: 18, layer_us: 41, launch_us: 405, request_us: 165000, prompt_token_us: 15}
