"""Hydra configs. A package, so that they ship in the wheel and are found from any folder."""
