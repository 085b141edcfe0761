"""Lets Hydra 1.3 start on Python 3.14."""

import argparse


def accept_lazy_help() -> None:
    """Since 3.14 argparse formats an option's help as it is added, and one of Hydra's is not a string."""
    argparse.ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
