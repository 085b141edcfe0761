# @package _global_
# Drafting: what it gains where the answer copies from its prompt, and what it costs elsewhere.
defaults:
  - common

sweeps:
  drafting:
    - workload=proofread mode=latency system.draft=none,lookup
  drafting_cost:
    - workload=${lists.paper} system.draft=none,lookup
