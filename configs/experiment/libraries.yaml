# @package _global_
# Today's Transformers, Guidance and LMQL. They are slow, so they run an eighth of the programs, once.
defaults:
  - common
  - _self_

time_cap: 250  # LMQL needs minutes for one program under a pattern.
sweeps:
  libraries:
    - workload=${lists.paper},${lists.others},shared_prefix repeats=1 system=sglang,transformers,guidance,lmql system.program_share=0.125
  agreement:  # An eighth is too few calls to say whether the answers agree.
    - workload=rag,react,hellaswag repeats=1 system=sglang,transformers system.program_share=1 system.dtype=float32
