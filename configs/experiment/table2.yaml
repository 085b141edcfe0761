# @package _global_
# Table 2: images and video, against Transformers as in the paper, and against today's vLLM.
defaults:
  - common

sweeps:
  table2:
    - workload=llava_image,llava_video time_cap=300 system=sglang system.dtype=auto,bfloat16
    - workload=llava_image,llava_video time_cap=300 system=transformers,vllm
