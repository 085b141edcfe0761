"""What `explain` says of a log."""
