# @package _global_
# One stream at 4 bits, with each system's quality, on families that nothing was tuned on.
defaults:
  - common

time_cap: 600
lists:
  pool: system.kv_tokens=5120 system.quantization=int4
  families: allenai/OLMo-2-0425-1B-Instruct,HuggingFaceTB/SmolLM3-3B,EleutherAI/pythia-160m
sweeps:
  families_int4:
    # OpenVINO's batching fails on its export of Granite.
    - ${lists.stream} ${lists.pool} system=sglang,llama_cpp model.path=ibm-granite/granite-4.0-350m
    - ${lists.stream} ${lists.pool} system=sglang,llama_cpp,openvino model.path=${lists.families}
