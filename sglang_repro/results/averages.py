"""Averages records of one shape, figure by figure."""

from collections.abc import Callable, Sequence
from typing import Any


def averaged(values: Sequence[Any], average: Callable[[list[Any]], float]) -> Any:
    """What is None counts for nothing, and a whole count stays an integer."""
    if isinstance(values[0], dict):
        return {name: averaged([one[name] for one in values if name in one], average) for name in values[0]}
    if isinstance(values[0], list):
        return [averaged(column, average) for column in zip(*values, strict=False)]
    if not (known := [value for value in values if value is not None]):
        return None
    found = average(known)
    return int(found) if isinstance(known[0], int) and found == int(found) else found
