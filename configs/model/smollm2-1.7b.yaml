path: HuggingFaceTB/SmolLM2-1.7B-Instruct
shape:  # with random_weights=true; null is as the model has it
  num_hidden_layers: null
