"""From repeats to the records that are stored."""

import hmac
from typing import Any, cast

from sglang_repro.harness.load.driver import Outcome
from sglang_repro.harness.load.latency import time_to_first_token
from sglang_repro.harness.measure.metrics import medians, token_counts
from sglang_repro.results.record import (
    FAULT_COUNTS,
    FORMAT,
    Figures,
    ProgramLine,
    RepeatRecord,
    Result,
    Setup,
)
from sglang_repro.results.secrets import without_secrets

# A first repeat whose hit rate is this far below the later ones' was colder than they.
COLDER_BY = 0.02


def without_text(line: ProgramLine, key: bytes) -> ProgramLine:
    """Hashes outputs and errors, which may quote a prompt. Without `key`, nobody can test a guess."""

    def hashed(value: object) -> str:
        return "sha256 " + hmac.digest(key, str(value).encode(errors="replace"), "sha256").hex()[:16]

    error = line["error"] and f"{line['error'].partition(':')[0]}: {hashed(line['error'])}"
    variables = {name: hashed(value) for name, value in line["variables"].items()}
    return {**line, "variables": variables, "error": error}


def program_line(outcome: Outcome, repeat: int, origin: float) -> ProgramLine:
    line: ProgramLine = {
        "id": outcome.task.id,
        "repeat": repeat,
        "variables": outcome.variables,
        "start_s": outcome.started_at - origin,
        "latency_s": outcome.latency_s,
        "in_system_s": outcome.in_system_s,
        "ttft_s": time_to_first_token(outcome.calls[0]) if outcome.calls else None,
        "calls": len(outcome.calls),
        **token_counts(outcome.calls),  # type: ignore[typeddict-item]  # It fears that ** brings a kind.
        "error": without_secrets(outcome.error),
    }
    if outcome.error_kind:
        line["error_kind"] = outcome.error_kind
    if tenant := outcome.tenant:
        line["tenant"] = tenant
    return line


def counts_in_medians(repeat: RepeatRecord) -> bool:
    """Not if it was cut short, or if the system was down: the median of two would then be half the truth."""
    metrics = repeat["metrics"]
    return repeat["complete"] and bool(metrics["programs_per_s"]) and metrics.get("capacity", 0) is not None


def build_result(setup: Setup, repeats: list[RepeatRecord], planned: int) -> Result:
    complete = [repeat for repeat in repeats if repeat["complete"]]
    counted = list(filter(counts_in_medians, repeats)) or complete or repeats
    programs, failed = (sum(repeat["counts"][name] for repeat in repeats) for name in ("programs", "failed"))
    figures, warm = _medians(counted), None
    if setup.get("system", {}).get("cache") == "warm" and len(counted) > 1 and "steps" not in counted[0]:
        first, later = _medians(counted[:1]), _medians(counted[1:])
        if (later["metrics"]["hit_rate"] or 0) - (first["metrics"]["hit_rate"] or 0) > COLDER_BY:
            figures, warm = first, later
    counts = cast(dict[str, Any], figures["counts"])
    for name in FAULT_COUNTS:
        known = [count for repeat in repeats if isinstance(count := repeat["counts"].get(name), int)]
        counts[name] = max(known, default=None)
    is_partial = failed or counts["lost_replicas"] or len(complete) < planned
    result: Result = {
        "format": FORMAT,
        "status": "failed" if programs and failed == programs else "partial" if is_partial else "ok",
        **without_secrets(setup),
        **figures,  # type: ignore[typeddict-item]  # It fears that ** brings a reason.
        "repeats": repeats,
    }
    return {**result, "warm": warm} if warm else result


def _medians(repeats: list[RepeatRecord]) -> Figures:
    parts = [
        {name: one[name] for name in one if name in Figures.__annotations__} for one in cast(Any, repeats)
    ]
    return cast(Figures, medians(parts))
