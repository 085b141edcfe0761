path: meta-llama/Llama-3.1-8B-Instruct
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: llama
  dtype: bfloat16
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 131072
