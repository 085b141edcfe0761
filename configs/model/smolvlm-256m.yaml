path: HuggingFaceTB/SmolVLM-256M-Instruct
split_images: false  # one tile an image, not up to 17
