path: HuggingFaceTB/SmolLM2-360M-Instruct
shape:  # with random_weights=true; null is as the model has it
  num_hidden_layers: null
