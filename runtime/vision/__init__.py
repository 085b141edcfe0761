"""Images and video: from files to frames, from frames to cache keys and embeddings."""
