# @package _global_
# What every experiment has. A line under `sweeps` is a sweep's overrides, and may quote these lists.
time_cap: 80
lists:
  paper: mmlu,react,generative_agents,tree_of_thought,skeleton_of_thought,llm_judge,hellaswag,json_decode,multi_turn_short,multi_turn_long,rag
  others: json_object,sharegpt,self_consistency,api_extraction
  # The paper has a bar for both Guidance and LMQL on these and MMLU, for Guidance on json_decode, and for LMQL on HellaSwag.
  libraries: react,generative_agents,tree_of_thought,skeleton_of_thought,llm_judge
