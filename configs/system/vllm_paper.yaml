# Today's vLLM, set up as the paper ran 0.2.5: no prefix cache, and a program's branches one after another.
defaults:
  - vllm_no_cache
  - _self_

name: vllm_paper
label: vllm_paper (stand-in for 0.2.5)
serial_branches: true
