"""What every system is given alike: the model's files, tokens, patterns, images, and this machine."""
