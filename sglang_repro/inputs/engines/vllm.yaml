# vLLM's V1 server with its defaults, from v1/core/sched/scheduler.py and engine/arg_utils.py.
rules:
  schedule: fcfs
  starvation_steps: null
  page_size: 16
  cache_prompts: planned
  admission: prompt
  prefill_first: false
  overtake_prefill: false
  step_tokens: 8192
  max_running: 1024
  tree_attention: false
  jump_forward: false
by_card:
  a10g: &smaller {step_tokens: 2048, max_running: 256}
  a100: *smaller
  l40s: *smaller
# gpu_memory_utilization, less the peak of a trial step, which samples for max_running sequences.
memory: {share: 0.9, logit_bytes: 15}
# On a card without 4-bit arithmetic it takes Marlin's kernels, which were not timed. These stand in.
without_fp4: {mxfp4: bfloat16, nvfp4: bfloat16, int4: bfloat16}
overheads:  # Fitted by +experiment=fidelity.
  {step_us: 630, sequence_us: 26, layer_us: 17.5, launch_us: 305, request_us: 15000, prompt_token_us: 10.5}
