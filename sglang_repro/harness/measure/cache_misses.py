"""Why a run's prompts miss the cache. It is stored without their text, for the gate to name a new cause."""

from itertools import islice
from typing import Any, cast

from sglang_repro.harness.load.driver import Repeat
from sglang_repro.protocol import System
from sglang_repro.results.record import Cause
from sglang_repro.traffic.cache.optimal import uses_of
from sglang_repro.traffic.report.explanation import causes
from sglang_repro.traffic.requests import Request

MOST_PROMPTS = 200


def causes_of_misses(repeat: Repeat, backend: System) -> list[Cause]:
    """`backend` is our engine, and the prompts are text alone."""
    tokenizer = cast(Any, backend).tokenizer
    calls = (call for outcome in repeat.outcomes for call in outcome.calls)
    uses = (use for call in calls for use in (uses_of(call.reply) or ())[:1])
    prompts = (use.computed[: use.prompt_tokens] for use in islice(uses, MOST_PROMPTS))
    requests = [Request(0, tokenizer.decode(ids, specials=True)) for ids in prompts]
    found = causes(requests, tokenizer) if requests else []
    return [{"kind": one.kind, "position": one.position} for one in found]
