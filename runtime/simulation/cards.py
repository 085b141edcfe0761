"""A GPU as a YAML file: its data sheet, and the constants of the operators that were timed on it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sglang_repro.runtime.simulation.operators import Curve, Work

FOLDER = Path(__file__).with_name("hardware")
CARDS = tuple(sorted(path.stem for path in FOLDER.glob("*.yaml")))
SHEET = ("memory_bytes", "memory_bytes_per_s", "bfloat16_flops", "link_bytes_per_s", "host_bytes_per_s")
OPTIONAL = ("fp8_flops", "fp4_flops", "int8_flops")


class Precision(NamedTuple):
    bytes: float
    """The size of one weight, with its share of the scales."""
    ceiling: str = "bfloat16_flops"
    like: str | None = None
    """The precision whose constants serve on a card that has none for this one."""


PRECISIONS = {
    "float32": Precision(4),
    "bfloat16": Precision(2),
    "fp8": Precision(1, "fp8_flops", "fp8_block"),
    "fp8_block": Precision(1, "fp8_flops", "fp8"),
    "int8": Precision(1, "int8_flops"),
    "int4": Precision(4.16 / 8, like="mxfp4"),
    "mxfp4": Precision(4.25 / 8),
    "nvfp4": Precision(4.5 / 8, "fp4_flops", "mxfp4"),
}


class Kernel(NamedTuple):
    curve: Curve
    operations_per_s: float
    bytes_per_s: float
    stand_in: str | None = None
    """The card or operator that lent these constants, if any did."""

    def __call__(self, work: Work) -> float:
        return float(self.curve.seconds(work, self.operations_per_s, self.bytes_per_s))


@dataclass(frozen=True)
class Card:
    name: str
    sheet: Mapping[str, float]
    curves: Mapping[str, Curve]
    """By `operator.variant`. A variant is a precision, or a number of ranks."""
    borrows: Mapping[str, str]
    """For what it has no curve of: a shipped card, by operator or for all `others`."""

    def ceilings(self, operator: str, variant: str) -> tuple[float, float]:
        """A card without arithmetic in some precision widens the weights to 16 bits as it reads them."""
        ceiling = PRECISIONS.get(variant, PRECISIONS["bfloat16"]).ceiling
        bytes_per_s = self.sheet["link_bytes_per_s" if operator == "all_reduce" else "memory_bytes_per_s"]
        return self.sheet.get(ceiling) or self.sheet["bfloat16_flops"], bytes_per_s

    def kernel(self, operator: str, variant: str = "bfloat16") -> Kernel:
        """Its own constants, else a like precision's, else those of the card that it borrows from."""
        alike = [variant]
        if precision := PRECISIONS.get(variant):
            alike = [
                one for one in (variant, precision.like) if one and PRECISIONS[one].ceiling in self.sheet
            ]
        cards = [self]
        while lender := cards[-1].borrows.get(operator) or cards[-1].borrows.get("others"):
            cards.append(_shipped_card(lender))
        for card, one in chain(product(cards, alike), product(cards, ["bfloat16"])):
            if curve := card.curves.get(key := f"{operator}.{one}"):
                stand_in = card.name if card is not self else None if one == variant else key
                return Kernel(curve, *self.ceilings(operator, variant), stand_in)
        raise ValueError(f"the card {self.name} has no constants for {operator}.{variant}, and borrows none")


def load_card(name: str) -> Card:
    """A shipped card by its name, or the file at this path."""
    path = FOLDER / f"{name}.yaml" if name in CARDS else Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"hardware={name} is not known as a card; choose {', '.join(CARDS)}, or a file")
    try:
        return card_of(path.stem, yaml.safe_load(path.read_bytes()))
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read the card {path}: {error}") from error


_shipped_card = cache(load_card)


def card_of(name: str, content: Any) -> Card:
    if not isinstance(content, dict):
        raise ValueError("it does not map names to values")
    if unknown := content.keys() - {*SHEET, *OPTIONAL, "borrows", "operators"}:
        raise ValueError(f"{unknown.pop()} is not known; a data sheet has {', '.join(SHEET + OPTIONAL)}")
    sheet = {key: _positive(key, content.get(key)) for key in (*SHEET, *filter(content.get, OPTIONAL))}
    borrows = content.get("borrows") or {}
    borrows = borrows if isinstance(borrows, dict) else {"others": borrows}
    if not all(lender in CARDS for lender in borrows.values()):
        raise ValueError(f"it can borrow only from {', '.join(CARDS)}")
    curves = {
        key: Curve(*(_positive(f"{field} of {key}", dict(own).get(field)) for field in Curve._fields))
        for key, own in dict(content.get("operators") or {}).items()
    }
    return Card(name, sheet, curves, borrows)


def _positive(name: str, value: Any) -> float:
    """YAML takes 3e12 for text."""
    with suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ValueError(f"{name} must be a number above 0, not {value!r}")
