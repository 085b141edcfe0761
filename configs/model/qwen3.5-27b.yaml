path: Qwen/Qwen3.5-27B
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: qwen3_5_text
  dtype: bfloat16
  vocab_size: 248320
  hidden_size: 5120
  intermediate_size: 17408
  num_hidden_layers: 64
  num_attention_heads: 24
  num_key_value_heads: 4
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 48
  max_position_embeddings: 262144
