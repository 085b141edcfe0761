# @package _global_
# What every experiment has. A line under `sweeps` is a sweep's overrides, and may quote these lists.
time_cap: 80
lists:
  paper: mmlu,react,generative_agents,tree_of_thought,skeleton_of_thought,llm_judge,hellaswag,json_decode,multi_turn_short,multi_turn_long,rag
  others: json_object,sharegpt,self_consistency,api_extraction
  # The paper has a bar for both Guidance and LMQL on these and MMLU, for Guidance on json_decode, and for LMQL on HellaSwag.
  libraries: react,generative_agents,tree_of_thought,skeleton_of_thought,llm_judge
  peers: vllm,llama_cpp,openvino
  prefill: workload=shared_prefix workload.size=32 workload.shared=600 workload.own=80 workload.output=1
  batch: workload=shared_prefix workload.size=16 workload.shared=600 workload.own=40 workload.output=64
  stream: workload=shared_prefix workload.size=1 workload.shared=0 workload.own=32 workload.output=64
