# @package _global_
# Today's Transformers, Guidance and LMQL. They are slow, so they run an eighth of the programs.
defaults:
  - common

sweeps:
  libraries:
    - workload=${lists.paper},json_object,sharegpt repeats=1 system=sglang,transformers,guidance,lmql system.program_share=0.125
