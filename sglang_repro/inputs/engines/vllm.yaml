# vLLM's server with its defaults. The comments say how each value compares with the source of vLLM 0.32.
# All of these rules agree with config/scheduler.py, config/cache.py and v1/core/sched/scheduler.py.
rules:
  schedule: fcfs
  starvation_steps: null
  page_size: 16  # Its default. A platform or an attention back end may choose another.
  cache_prompts: planned  # A block is cached as soon as it is allocated.
  admission: prompt  # The whole prompt must fit, and no blocks are kept free.
  prefill_first: false
  overtake_prefill: false
  step_tokens: 8192  # As engine/arg_utils.py has for an H100 or H200.
  max_running: 1024
  tree_attention: false  # 0.32 has no cascade attention.
  jump_forward: false
by_card:  # As engine/arg_utils.py has for an A100, for any card under 70 GiB, and for any of 160 GiB or more.
  a10g: &smaller {step_tokens: 2048, max_running: 256}
  a100: *smaller
  l40s: *smaller
  b200: {step_tokens: 16384}
# gpu_memory_utilization, less the peak of a trial step, which samples for max_running sequences.
# 0.32 differs: its share is 0.92, and it takes its CUDA graphs' memory out of that too.
# logit_bytes is not in its source. A test holds the pools against those that real servers reported.
memory: {share: 0.9, logit_bytes: 15}
# Its 4-bit kernels on a card without 4-bit arithmetic were not timed, so these stand in. 0.32 mostly
# takes Marlin's there, but on an H100 or H200 it tries Triton's first for gpt-oss, and Machete for int4.
without_fp4: {mxfp4: bfloat16, nvfp4: bfloat16, int4: bfloat16}
overheads:  # Fitted by +experiment=fidelity, to servers that ran earlier versions.
  {step_us: 630, sequence_us: 26, layer_us: 17.5, launch_us: 305, request_us: 15000, prompt_token_us: 10.5}
