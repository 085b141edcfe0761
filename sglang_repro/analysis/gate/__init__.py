"""Whether a new run is worse than an old one."""
