# @package _global_
# The compressed FSM: without jumps, and rebuilt for each request.
defaults:
  - common

sweeps:
  fsm:
    - workload=json_object system.jump_forward=true,false
    - workload=json_object system.fsm_cache=false
