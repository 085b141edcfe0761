"""Chains the fixes to a log, best first, and gives every token that misses the cache a cause."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sglang_repro.traffic.engines.rules import PROMPT, READ, Served
from sglang_repro.traffic.layout.prefix_tree import PrefixTree, Tokens
from sglang_repro.traffic.miss_causes.breaks import broken_tokens
from sglang_repro.traffic.miss_causes.cause import Example, excerpt
from sglang_repro.traffic.miss_causes.diagnosis import AppliedFix
from sglang_repro.traffic.miss_causes.steady_values import SteadyValue
from sglang_repro.traffic.miss_causes.varying_text import WHAT_VARIES
from sglang_repro.traffic.read.summary import listed_names, plural
from sglang_repro.traffic.report.ledger import Ledger, Setup

LEAST_SAVING = 0.02
"""What a change of settings must save, as a share of what the prompts cost today."""
# Shares of the prompt tokens. They are low enough that 20 points between any two rates make a finding.
LEAST_EXPIRED, LEAST_BY_RULES, LEAST_GAP = 0.01, 0.15, 0.1
MOST_DETAILS = 10
_OWN_MISSES = "fix the routing among replicas, or the eviction from a cache that is too small"
_VENDORS_MISSES = "fix the routing, so calls reach one account and region after their prefix is written"


@dataclass(frozen=True)
class Finding:
    kind: str
    summary: str
    fix: str
    details: Sequence[str]
    position: int
    """In tokens."""
    file: str
    line: int
    """With `file`, the place of one request that shows it."""
    excerpt: str
    """That request's text there, with what varies between « and »."""
    requests: int
    tokens_lost: int
    hit_rate_if_fixed: float
    """With the findings before it fixed too. For a change to the prompts it is the attainable one."""
    engine_hit_rate_if_fixed: float
    money_saved: float | None
    cost_if_fixed: float | None
    is_best_case: bool
    """The fix has a cost of its own, which is not counted."""
    tree_row: float | None
    """Where that request lies in the figure of the tree."""


class Step(NamedTuple):
    kind: str
    summary: str
    advice: str
    setup: Setup
    details: Sequence[str] = ()
    fix: AppliedFix | None = None
    is_best_case: bool = False


class Findings:
    def __init__(
        self, ledger: Ledger, decode: Callable[[Tokens], str], row_of: Callable[[int], float | None]
    ) -> None:
        self.ledger, self._decode, self._row_of = ledger, decode, row_of
        self.setup, self.served = ledger.today, ledger.served(ledger.today)
        """Both include the fixes so far."""
        self.found: list[Finding] = []
        prompt_costs = ledger.costs(self.served) - ledger.output_costs
        self._least = LEAST_SAVING * float(prompt_costs[: ledger.size].sum())
        self.tokens_by_cause = Counter(cached=ledger.tokens(self.served, READ))

    def chain(self, fixes: Sequence[AppliedFix]) -> None:
        """Fixes to the prompts keep their order. One to the settings goes where it saves more."""
        pending = ((fix, fix.tree()) for fix in fixes)
        fix = next(pending, None)
        while steps := [*([self._step_of(*fix)] if fix else ()), *self._remedies(self.setup)]:
            step = min(steps, key=lambda step: self._cost(step.setup))
            self._take(step, self.ledger.served(step.setup), step.fix and step.fix.example)
            fix = next(pending, None) if step.fix else fix
        self._account_for_the_rest()

    def note_steady(self, values: Sequence[SteadyValue], constants: Container[str]) -> None:
        firsts = {one.kind: one for one in reversed(values) if one.value not in constants}
        places = {kind: one.locate() for kind, one in firsts.items()}
        for kind, (example, at_risk) in sorted(places.items(), key=lambda item: item[1][0].position):
            summary = (
                f"{WHAT_VARIES[kind]} at token {example.position} is the same throughout this log, "
                f"and would hide {at_risk:,} shared tokens if it changed in each request"
            )
            advice = "move it to the end of the prompt, unless it is a constant"
            self._take(Step(kind, summary, advice, self.setup), self.served, example)

    def _step_of(self, fix: AppliedFix, tree: PrefixTree) -> Step:
        """Text that has become shared saves nothing until a breakpoint follows it."""
        cause, setup = fix.cause, self.setup._replace(tree=tree)
        if moved := next((one for one in self._remedies(setup) if one.kind == "breakpoints"), None):
            advice = f"{cause.advice}, and {moved.advice}"
            return Step(cause.kind, cause.summary, advice, moved.setup, moved.details, fix)
        return Step(cause.kind, cause.summary, cause.advice, setup, (), fix)

    def _remedies(self, setup: Setup) -> Iterator[Step]:
        most = self._cost(setup) - self._least
        for at, (rules, calls) in enumerate(zip(setup.rules, self.ledger.groups, strict=True)):
            for remedy in rules.remedies(setup.tree, calls):
                changed = setup._replace(rules=(*setup.rules[:at], remedy.rules, *setup.rules[at + 1 :]))
                if self._cost(changed) < most:
                    models = listed_names({call.request.model or "no model" for call in calls})
                    summary = remedy.summary + f" (on {models})" * (len(setup.rules) > 1)
                    yield Step(remedy.kind, summary, remedy.advice, changed, remedy.details)
        if setup.follows_log and (gap := self._gap())[0] - gap[1] > LEAST_GAP:
            summary = "One cache would hit {:.1%}, and the log shows {:.1%}".format(*gap)
            is_hosted = all(rules.is_vendor for rules in setup.rules)
            advice = _VENDORS_MISSES if is_hosted else _OWN_MISSES
            yield Step("logged_hits_low", summary, advice, setup._replace(follows_log=False))

    def _gap(self) -> tuple[float, float]:
        """Today's hit rate by the rules and by the log, over the requests that have both."""
        ledger = self.ledger
        counted = np.flatnonzero(ledger.is_counted[: ledger.size])
        by_rules, by_log = (how(ledger.today)[counted] for how in (ledger.predicted, ledger.served))
        return (self._hit_rate(by_rules), self._hit_rate(by_log)) if len(counted) else (0, 0)

    def _account_for_the_rest(self) -> None:
        """Gives a cause to the misses that are left once no change of settings helps."""
        ledger, setup, tree = self.ledger, self.setup, self.setup.tree
        groups = zip(setup.rules, ledger.groups, strict=True)
        lasting = setup._replace(rules=tuple(rules.lasting(tree, calls) for rules, calls in groups))
        kept, by_rules = ledger.served(lasting), ledger.predicted(lasting)
        read, kept_read, rules_read = (ledger.tokens(one, READ) for one in (self.served, kept, by_rules))
        rest = {
            "new_text": tree.prompt_tokens - tree.cached_tokens,
            "engine_rules": tree.cached_tokens - rules_read,
            "expiry": kept_read - read,
            "other": rules_read - kept_read,
        }
        if rest["expiry"] >= LEAST_EXPIRED * tree.prompt_tokens:
            advice = "keep the cache through those waits, as by a request that reads it in time"
            step = Step("expired_cache", "The cache expires in some waits", advice, setup, is_best_case=True)
            rest["expiry"] -= self._take(step, kept)
        beats_rules = (gap := self._gap())[1] - gap[0] > LEAST_GAP
        unused = rest["engine_rules"] + max(rest["other"], 0)
        if unused >= LEAST_BY_RULES * tree.prompt_tokens and not beats_rules:
            lost = np.array(tree.hits) - by_rules[: ledger.size, READ]
            rest["engine_rules"] -= self._take(self._limit_at(int(lost.argmax())), self._reading_more(lost))
        if (lost := np.array(list(broken_tokens(tree, ledger.calls[: ledger.size])))).any():
            largest = np.argsort(-lost)[: min(MOST_DETAILS, np.count_nonzero(lost))]
            details = [f"{lost[n]:,} tokens from token {tree.hits[n]:,} on, {self._when(n)}" for n in largest]
            summary = f"A growing history is rewritten, in {plural(int((lost > 0).sum()), 'request')}"
            step = Step("broken_prefix", summary, "leave what was sent as it is", setup, details)
            rest["new_text"] -= self._take(step, self._reading_more(lost))
        if beats_rules:
            summary = "The rules give {:.1%}, and the log shows {:.1%}".format(*gap)
            advice = "check --engine, and that the log has all the traffic: the cache may have been warm"
            surplus = ledger.served(ledger.today) - ledger.predicted(ledger.today)
            example = self._example(int(surplus[: ledger.size, READ].argmax()), self.served)
            self._take(Step("logged_hits_high", summary, advice, setup), self.served, example)
        self.tokens_by_cause.update(rest)

    def _reading_more(self, tokens: Served) -> Served:
        served = self.served.copy()
        served[: len(tokens), READ] += tokens
        return np.minimum(served, served[:, [PROMPT]])

    def _limit_at(self, request: int) -> Step:
        call = self.ledger.calls[request]
        rules = self.setup.rules[[call in group for group in self.ledger.groups].index(True)]
        if (shared := round(self.setup.tree.hits[request] * call.scale)) < rules.minimum:
            summary = f"Prompts share up to {shared:,} tokens, too short for the minimum of {rules.minimum:,}"
            advice = "make the shared start that long with text of use, or take a model that needs less"
            return Step("under_minimum", summary, advice, self.setup, is_best_case=True)
        summary = f"Shared text is computed again under the rules of {rules}"
        advice = "use a cache that reuses any prefix"
        return Step("engine_rules", summary, advice, self.setup, is_best_case=True)

    def _example(self, request: int, served: Served) -> Example:
        """Shows where the request stops hitting the cache."""
        position = round(served[request, READ])
        if self.ledger.calls[request].unhashed is not None:
            return Example(request, position, self._when(request))
        return Example(request, position, excerpt(self.setup.tree[request], position, position, self._decode))

    def _when(self, number: int) -> str:
        request = self.ledger.calls[number].request
        time = "" if request.time is None else f", at {request.time:,.0f} s"
        return f"in {Path(request.file).name}{time}"

    def _take(self, step: Step, served: Served, example: Example | None = None) -> int:
        """Makes it a finding, and returns the tokens that it regains."""
        ledger, gains = self.ledger, (served - self.served)[: self.ledger.size, READ]
        shown = served if step.kind == "breakpoints" else self.served  # A mark goes where a read ends.
        example = example or self._example(int(gains.argmax()), shown)
        missed = [ledger.tokens(one, PROMPT) - ledger.tokens(one, READ) for one in (self.served, served)]
        before, after = (float(ledger.costs(one).sum()) for one in (self.served, served))
        request, rate = ledger.calls[example.request].request, self._hit_rate(served)
        self.found.append(
            Finding(
                kind=step.kind,
                summary=step.summary,
                fix=step.advice,
                details=list(step.details),
                position=example.position,
                file=request.file,
                line=request.line,
                excerpt=example.excerpt,
                requests=step.fix.requests if step.fix else int((gains >= 1).sum()),
                tokens_lost=missed[0] - missed[1],
                hit_rate_if_fixed=step.setup.tree.hit_rate if step.fix else rate,
                engine_hit_rate_if_fixed=rate,
                money_saved=before - after if ledger.prices else None,
                cost_if_fixed=after if ledger.prices else None,
                is_best_case=step.is_best_case,
                tree_row=self._row_of(example.request),
            )
        )
        self.setup, self.served = step.setup, served
        self.tokens_by_cause[step.kind] += missed[0] - missed[1]
        return missed[0] - missed[1]

    def _cost(self, setup: Setup) -> float:
        return float(self.ledger.costs(self.ledger.served(setup)).sum())

    def _hit_rate(self, served: Served) -> float:
        return self.ledger.tokens(served, READ) / max(1, self.ledger.tokens(served, PROMPT))
