"""What recorded calls say about caching, whatever system served them."""
