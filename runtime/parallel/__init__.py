"""More than one device: the ranks of tensor parallelism, and replicas behind a router."""
