path: meta-llama/Llama-3.1-70B-Instruct
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: llama
  dtype: bfloat16
  vocab_size: 128256
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  max_position_embeddings: 131072
