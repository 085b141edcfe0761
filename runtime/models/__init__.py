"""A file for each architecture, and what loads, shards and fuses them."""
