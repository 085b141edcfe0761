"""Scripts that run in the baselines' own environments. Of this project they load only the protocol."""
