"""From repeats to the records that are stored."""

import hashlib

from sglang_repro.harness.driver import Outcome
from sglang_repro.harness.metrics import medians, time_to_first_token, token_counts
from sglang_repro.results.record import FORMAT, ProgramLine, RepeatRecord, Result, Setup

# A median would hide these, if they befell only some of the repeats.
MISHAPS = ("failed", "retried_calls", "lost_replicas")


def without_text(line: ProgramLine) -> ProgramLine:
    """An output may repeat its prompt, and a server's error may quote it."""

    def hashed(value: object) -> str:
        return "sha256 " + hashlib.sha256(str(value).encode(errors="replace")).hexdigest()[:16]

    error = line["error"] and f"{line['error'].partition(':')[0]}: {hashed(line['error'])}"
    variables = {name: hashed(value) for name, value in line["variables"].items()}
    return {**line, "variables": variables, "error": error}


def program_line(outcome: Outcome, repeat: int, origin: float) -> ProgramLine:
    line: ProgramLine = {
        "id": outcome.task.id,
        "repeat": repeat,
        "variables": outcome.variables,
        "start_s": outcome.started_at - origin,
        "latency_s": outcome.finished_at - outcome.started_at,
        "ttft_s": time_to_first_token(outcome.calls[0]) if outcome.calls else None,
        "calls": len(outcome.calls),
        **token_counts(outcome.calls),  # type: ignore[typeddict-item]  # It fears that ** brings a kind.
        "error": outcome.error,
    }
    if outcome.error_kind:
        line["error_kind"] = outcome.error_kind
    return line


def build_result(setup: Setup, repeats: list[RepeatRecord], planned: int) -> Result:
    complete = [repeat for repeat in repeats if repeat["complete"]]
    counted = complete or repeats  # A repeat that was cut short would skew the medians.
    programs, failed = (sum(repeat["counts"][name] for repeat in repeats) for name in ("programs", "failed"))
    counts = medians([repeat["counts"] for repeat in counted])
    for name in MISHAPS:
        known = [count for repeat in repeats if isinstance(count := repeat["counts"].get(name), int)]
        counts[name] = max(known, default=None)
    is_partial = failed or counts["lost_replicas"] or len(complete) < planned
    return {
        "format": FORMAT,
        "status": "failed" if programs and failed == programs else "partial" if is_partial else "ok",
        **setup,  # type: ignore[typeddict-item]  # It fears that ** brings a reason.
        "metrics": medians([repeat["metrics"] for repeat in counted]),
        "counts": counts,
        "repeats": repeats,
    }
