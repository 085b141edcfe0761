# SGLang as the paper describes it: Algorithm 1, with no CUDA graphs. Its overheads are assumptions.
rules:
  schedule: lpm
  starvation_steps: null
  cache_prompts: finished
  admission: first_fit
  prefill_first: true
  overtake_prefill: false
  chunked_prefill: false
  step_tokens: 4096
  tree_attention: false
  overlap: false
cuda_graphs: false
memory: {share: 0.9}
overheads: {step_us: 1000, sequence_us: 50, layer_us: 15, launch_us: 350, request_us: 5000, prompt_token_us: 3}
