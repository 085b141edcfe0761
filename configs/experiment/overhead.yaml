# @package _global_
# The tree's upkeep, where nothing is shared.
defaults:
  - common

sweeps:
  overhead:
    - workload=sharegpt system.cache=radix,none
