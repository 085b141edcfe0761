"""The record that the harness writes and analysis reads, and its files. See docs/results.md."""
