"""One measurement: from its repeats to its metrics and stored records."""
