# What every baseline has. docs/baselines.md describes the settings.
label: null
build: official
dtype: auto
quantization: none
kv_tokens: null
timeout: 600
program_share: 1
model:
  path: ${model.path}
  device: ${device}
  kv_tokens: ${..kv_tokens}
  random_weights: ${model.random_weights}
  split_images: ${model.split_images}
