# @package _global_
# Figure 8c: the ablations. Each pool holds about two of the longest requests: without that pressure, the order of
# admission changes nothing.
defaults:
  - common

sweeps:
  fig8c:
    - workload=llm_judge time_cap=40 system.kv_tokens=2400 system.cache=radix,none,table
    - workload=llm_judge time_cap=40 system.kv_tokens=2400 system.schedule=fcfs,random
    - workload=llm_judge time_cap=40 system.kv_tokens=2400 frontend.parallel=false
    - workload=llm_judge time_cap=40 system.kv_tokens=2400 frontend.hint=false
    - workload=tree_of_thought time_cap=40 system.kv_tokens=1000 system.cache=radix,none,table
    - workload=tree_of_thought time_cap=40 system.kv_tokens=1000 system.schedule=fcfs,random
    - workload=tree_of_thought time_cap=40 system.kv_tokens=1000 frontend.parallel=false
    - workload=tree_of_thought time_cap=40 system.kv_tokens=1000 frontend.hint=false
    - workload=mmlu time_cap=40 system.kv_tokens=1600 system.cache=radix,none,table
    - workload=mmlu time_cap=40 system.kv_tokens=1600 system.schedule=fcfs,random
    - workload=mmlu time_cap=40 system.kv_tokens=1600 frontend.parallel=false
    - workload=mmlu time_cap=40 system.kv_tokens=1600 frontend.hint=false
    - workload=multi_turn_short time_cap=40 system.kv_tokens=3200 system.cache=radix,none,table
    - workload=multi_turn_short time_cap=40 system.kv_tokens=3200 system.schedule=fcfs,random
    - workload=multi_turn_short time_cap=40 system.kv_tokens=3200 frontend.parallel=false
    - workload=multi_turn_short time_cap=40 system.kv_tokens=3200 frontend.hint=false
