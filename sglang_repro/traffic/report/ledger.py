"""What each request reads from the cache and what it costs: today, and under other prompts or rules."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sglang_repro.traffic.engines.rules import LONG, PROMPT, READ, Call, Rules, Served, cost_of
from sglang_repro.traffic.layout.prefix_tree import PrefixTree
from sglang_repro.traffic.report.prices import Prices


class Setup(NamedTuple):
    tree: PrefixTree
    rules: tuple[Rules, ...]
    """One for each of the ledger's groups."""
    follows_log: bool = True
    """Whether the logged misses count too, where the rules do not explain them."""


class Ledger:
    def __init__(
        self,
        tree: PrefixTree,
        calls: Sequence[Call],
        rules: Mapping[str | None, Rules],
        prices: Prices | None,
    ) -> None:
        """The calls after the tree's have no prompt, and count only in the bill."""
        self.calls, self.size, self.prices = calls, len(tree), prices
        groups: dict[Rules, list[Call]] = {}
        for call in calls[: len(tree)]:
            groups.setdefault(rules[call.request.model], []).append(call)
        self.groups, self.today = list(groups.values()), Setup(tree, tuple(groups))
        self._served = WeakKeyDictionary[PrefixTree, dict[tuple[int, Rules], Served]]()

        requests = [call.request for call in calls]
        self.scale = np.array([call.scale for call in calls])
        # A server may leave a count of 0 out.
        counting = {one.model for one in requests if one.cached_tokens is not None}
        self.is_counted = np.array([bool(one.input_tokens) and one.model in counting for one in requests])
        counts = [
            (r.input_tokens, r.cached_tokens or 0, r.long_written_tokens, r.written_tokens) for r in requests
        ]
        self.logged = np.array(counts, float) / self.scale[:, None]
        """As `Served`, in our tokens. NaN where the log says nothing."""
        self.logged[:, LONG:] += self.logged[:, [READ]]
        self._predicted_today = self.predicted(self.today)

        self._relative = np.array([rules[one.model].relative_prices for one in requests])
        self._prices, self.output_costs = self._relative, np.zeros(len(calls))
        if prices:
            tiers = cache(lambda model: prices.tiers(model, rules[model]))
            sized = zip(requests, self._predicted_today[:, PROMPT] * self.scale, strict=True)
            rows = np.array([next(row for above, row in tiers(one.model) if n > above) for one, n in sized])
            self._prices = rows[:, :-1]
            self.output_costs = rows[:, -1] * [one.output_tokens or 0 for one in requests]

    def predicted(self, setup: Setup) -> Served:
        """What each request is served by the rules alone."""
        served, known = np.zeros((len(self.calls), 4)), self._served.setdefault(setup.tree, {})
        served[self.size :, PROMPT] = np.nan_to_num(self.logged[self.size :, PROMPT])
        for key, calls in zip(enumerate(setup.rules), self.groups, strict=True):
            if key not in known:
                known[key] = key[1].serve(setup.tree, calls)
            served[[call.number for call in calls]] = known[key]
        return served

    def served(self, setup: Setup) -> Served:
        """The log's own counts where it has them, moved by as much as the setup moves the prediction."""
        predicted, today, logged = self.predicted(setup), self._predicted_today, self.logged
        follows = self.is_counted & (setup.follows_log | (np.arange(len(today)) >= self.size))
        is_same = follows & (predicted == today).all(1)
        served = np.where(is_same[:, None] & ~np.isnan(logged), logged, predicted)
        shortfall, read = today[:, READ] - logged[:, READ], predicted[:, READ]
        moved = np.where(shortfall > 0, read - shortfall, np.maximum(read, logged[:, READ]))
        served[:, READ] = np.where(follows, moved.clip(0, served[:, PROMPT]), read)
        served[:, LONG] = served[:, LONG:].min(1)
        return served

    def costs(self, served: Served) -> NDArray[np.float64]:
        """Each request's cost. Without prices, the unit is one uncached token."""
        return np.asarray(self.scale * cost_of(served, self._prices) + self.output_costs)

    def totals(self, fixed: Served, names: Sequence[str]) -> dict[str, dict[str, Any]]:
        """`names` has each call's group. Gives the totals of each group, the dearest first."""
        today, predicted = self.served(self.today), self._predicted_today
        uncached, has_prompt = predicted * [1, 0, 0, 0], np.arange(len(names)) < self.size
        logged = np.where(self.is_counted[:, None], self.logged * self.scale[:, None], 0)
        costs = {
            "cost": self.costs(today),
            "cost_without_cache": self.costs(uncached),
            "cost_after_all_fixes": self.costs(fixed),
            "output_cost": self.output_costs,
        }
        hits = np.pad(self.today.tree.hits, (0, len(names) - self.size))
        distinct, index = np.unique(names, return_inverse=True)

        def total(values: Any) -> list[float]:
            return list(np.bincount(index, values).tolist())

        def rate(read: Any, of: Any) -> list[float | None]:
            return [
                part / whole if whole else None for part, whole in zip(total(read), total(of), strict=True)
            ]

        counted = has_prompt | (self.size == 0)
        columns: dict[str, Sequence[Any]] = {
            "requests": list(map(round, total(counted))),
            "prompt_tokens": list(map(round, total(predicted[:, PROMPT] * counted))),
            "optimal_hit_rate": rate(hits, predicted[:, PROMPT] * has_prompt),
            "engine_hit_rate": rate(predicted[:, READ], predicted[:, PROMPT] * has_prompt),
            "logged_hit_rate": rate(logged[:, READ], logged[:, PROMPT]),
            **{name: total(each) if self.prices else [None] * len(distinct) for name, each in costs.items()},
            "billed_tokens": total(cost_of(today, self._relative) * counted),
        }
        return {
            str(distinct[at]): {name: column[at] for name, column in columns.items()}
            for at in np.argsort(total(-costs["cost"]), kind="stable")
        }

    def tokens(self, served: Served, column: int) -> int:
        return round(float(served[: self.size, column].sum()))
