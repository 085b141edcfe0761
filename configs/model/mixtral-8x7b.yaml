path: mistralai/Mixtral-8x7B-Instruct-v0.1
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: mixtral
  vocab_size: 32000
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 32768
  num_local_experts: 8
  num_experts_per_tok: 2
