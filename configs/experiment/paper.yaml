# @package _global_
# The whole evaluation.
defaults:
  - peers
  - fig5
  - fig6
  - fig7
  - fig8ab
  - fig8c
  - fig12
  - fig13
  - table2
  - overhead
  - fsm
  - speculation
  - router
  - theorem
