path: google/gemma-3-4b-it
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: gemma3_text
  dtype: bfloat16
  vocab_size: 262208
  hidden_size: 2560
  intermediate_size: 10240
  num_hidden_layers: 34
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  sliding_window: 1024
  max_position_embeddings: 131072
