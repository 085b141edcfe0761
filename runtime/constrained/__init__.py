"""Constrained decoding: patterns and schemas become machines that mask tokens and force text."""
