"""The user's prices: those of a list in LiteLLM's layout, and else the same for every model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sglang_repro.traffic.engines.rules import Rules

INPUT, READ, OUTPUT = "input_cost_per_token", "cache_read_input_token_cost", "output_cost_per_token"
WRITE, LONG_WRITE = "cache_creation_input_token_cost", "cache_creation_input_token_cost_above_1hr"
_DATE = re.compile(r"-(\d{8}|\d{4}-\d\d-\d\d)$")
_TIER = re.compile(r"(.+)_above_(\d+)k_tokens")


@dataclass(frozen=True)
class Prices:
    """Of one token. `listed` has them by model, and `others` holds for any model that it lacks."""

    others: Mapping[str, float] = field(default_factory=dict)
    listed: Mapping[str, Any] = field(default_factory=dict)
    currency: str = "USD"

    def tiers(self, model: str | None, rules: Rules) -> list[tuple[int, list[float]]]:
        """For prompts over each length, longest first: the prices of `Served`'s columns, and of output."""
        entry = self._entry(model)
        tiers: dict[int, dict[str, Any]] = {-1: {}}
        for found in filter(None, map(_TIER.fullmatch, entry)):
            tiers.setdefault(1000 * int(found[2]), {})[found[1]] = entry[found[0]]
        return [(above, _row(model, entry | tiers[above], rules)) for above in sorted(tiers, reverse=True)]

    def _entry(self, model: str | None) -> dict[str, Any]:
        """A log or the list may have a provider before a model's name, or a date after it."""
        bare = (model or "").rpartition("/")[2]
        names = [model or "", bare, _DATE.sub("", bare)]
        listed = {name: name.rpartition("/")[2] for name in self.listed}
        alike = [name for name, own in listed.items() if own in names[1:]]
        if len(alike := alike or [name for name, own in listed.items() if _DATE.sub("", own) == bare]) == 1:
            names += alike
        entry = next((self.listed[name] for name in names if name in self.listed), self.others)
        if not isinstance(entry, Mapping) or entry.get(INPUT) is None:
            whose = f"the model {model!r:.200}" if model else "requests that name no model"
            raise ValueError(f"the price list has no {INPUT} for {whose}; add it, or give --prices too")
        return {key: value for key, value in entry.items() if value is not None}


def _row(model: str | None, entry: Mapping[str, Any], rules: Rules) -> list[float]:
    for key in entry.keys() & {INPUT, READ, OUTPUT, WRITE, LONG_WRITE}:
        if type(entry[key]) not in (int, float) or not 0 <= entry[key] < math.inf:
            raise ValueError(f"the {key} of {model!r:.200} must be a number of at least 0")
    base, (_, _, long, write) = entry[INPUT], rules.relative_prices
    # A write's price of 0 means that it costs no more than other input.
    short = entry.get(WRITE, base * write)
    writes = entry.get(LONG_WRITE, short and base * long) or base, short or base
    return [base, entry.get(READ, base), *writes, entry.get(OUTPUT, 0)]
