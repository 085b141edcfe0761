path: llava-hf/llava-1.5-7b-hf
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: llava
  text_config:
    model_type: llama
    vocab_size: 32064
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 32
    max_position_embeddings: 4096
  vision_config:
    model_type: clip_vision_model
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16
    image_size: 336
    patch_size: 14
