path: llava-hf/LLaVA-NeXT-Video-34B-hf
# Used only with model.random_weights=true, so that no access to the weights is needed.
shape:
  model_type: llava_next_video
  text_config:
    model_type: llama
    vocab_size: 64064
    hidden_size: 7168
    intermediate_size: 20480
    num_hidden_layers: 60
    num_attention_heads: 56
    num_key_value_heads: 8
    max_position_embeddings: 4096
  vision_config:
    model_type: clip_vision_model
    hidden_size: 1024
    intermediate_size: 4096
    num_hidden_layers: 24
    num_attention_heads: 16
    image_size: 336
    patch_size: 14
