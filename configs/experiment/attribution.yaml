# @package _global_
# The gain over a peer as a product of parts. From vLLM without its cache, to our plain engine, and then one idea at a
# time: prefix cache, scheduling, frontend parallelism, compressed FSM, and our own shared-prefix attention.
# Today's engines run beside the long programs, for the claim on latency.
defaults:
  - common

lists:
  long: workload=tree_of_thought,json_decode,skeleton_of_thought,react ${lists.alone}
sweeps:
  attribution: ${lists.ladder}
  attribution_latency:
    - ${lists.long} system.tree_attention=true,false
    - ${lists.long} system.schedule=lpm,fcfs ${lists.rest_off}
    - ${lists.long} system=sglang_plain,vllm_paper,${lists.peers}
    - workload=json_decode ${lists.alone} system.tree_attention=false system.jump_forward=false
