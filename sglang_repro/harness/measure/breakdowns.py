"""A repeat's figures by turn and by tenant. They stay few, however many there are of those."""

from collections import Counter
from collections.abc import Sequence

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.harness.load.latency import spread, time_to_first_token
from sglang_repro.harness.measure.metrics import token_counts
from sglang_repro.protocol import CallRecord
from sglang_repro.results.cells import grouped
from sglang_repro.results.record import NO_TENANT, OTHER_TENANTS, Figures

MOST_TENANTS = 16


def add_groups(record: Figures, outcomes: Sequence[Outcome]) -> None:
    """A grouping with just one group is left out."""
    succeeded = [outcome for outcome in outcomes if not outcome.error]
    busiest = dict(Counter(outcome.tenant for outcome in succeeded).most_common(MOST_TENANTS))
    tenants = grouped(
        succeeded, lambda one: (one.tenant or NO_TENANT) if one.tenant in busiest else OTHER_TENANTS
    )
    turns = grouped((call for one in succeeded for call in one.calls), _last_turn)
    if len(turns) > 1:
        names = {last: f"{last // 2 + 1}-{last}" if last > 4 else str(last) for last in sorted(turns)}
        record["by_turn"] = {name: _of_calls(turns[last]) for last, name in names.items()}
    if len(tenants) > 1:
        record["by_tenant"] = {name: _of_programs(tenants[name]) for name in sorted(tenants)}


def _last_turn(call: CallRecord) -> int:
    """Of the call's group, counted from 1. The groups are 1, 2, 3, 4, 5-8, 9-16, and so on."""
    return turn + 1 if (turn := call.origin.turn) < 4 else 1 << turn.bit_length()


def _of_calls(calls: Sequence[CallRecord]) -> dict[str, float | None]:
    tokens, first = token_counts(calls), spread(map(time_to_first_token, calls))
    prompt, cached = tokens["prompt_tokens"], tokens["cached_tokens"]
    hit_rate = cached / prompt if prompt and cached is not None else None
    return {
        "calls": len(calls),
        "hit_rate": hit_rate,
        "ttft_mean_s": first["mean"],
        "ttft_p95_s": first["p95"],
    }


def _of_programs(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    latency = spread(outcome.latency_s for outcome in outcomes)
    own = {"programs": len(outcomes), "latency_mean_s": latency["mean"], "latency_p95_s": latency["p95"]}
    return own | _of_calls([call for outcome in outcomes for call in outcome.calls])
