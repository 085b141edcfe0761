# @package _global_
# The work counts that CI compares with a stored baseline. The simulator runs the real scheduler and tree, and
# its counts are the same on every machine.
defaults:
  - common
  - _self_

repeats: 1
time_cap: null
data:
  sample: true
lists:
  counted: system=simulated system.hardware=a10g system.step_tokens=512
sweeps:
  gate:
    - workload=mmlu,hellaswag,tree_of_thought,json_object,multi_turn_short ${lists.counted} system.kv_tokens=3000
