# @package _global_
# A first report, with no baseline to install.
defaults:
  - theorem
  - fsm
  - speculation
  - overhead
  - _self_

time_cap: 30
sweeps:
  cache:
    - workload=mmlu,llm_judge,multi_turn_short,rag system.cache=radix,none
