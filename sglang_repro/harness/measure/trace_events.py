"""A run's steps and calls in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

from sglang_repro.harness.load.driver import Repeat


def trace_events(repeat: Repeat, number: int) -> Iterator[dict[str, Any]]:
    """A repeat shows as a process: the engine's track first, and then a track for each program."""

    def event(track: int, name: str, started_at: float, finished_at: float, **details: Any) -> dict[str, Any]:
        times = {"ts": (started_at - repeat.started_at) * 1e6, "dur": (finished_at - started_at) * 1e6}
        return {"ph": "X", "pid": number + 1, "tid": track, "name": name, **times, "args": details}

    def title(track: int, kind: str, name: str) -> dict[str, Any]:
        return {"ph": "M", "pid": number + 1, "tid": track, "name": f"{kind}_name", "args": {"name": name}}

    yield title(1, "process", f"repeat {number + 1}")
    yield title(1, "thread", "engine")
    for span in repeat.spans:
        work = {
            name: getattr(span, name)
            for name in ("tokens", "sequences", "operations", "bytes")
            if span.tokens
        }
        yield event(1, span.name, span.started_at, span.finished_at, **work)
    for track, outcome in enumerate(repeat.outcomes, 2):
        yield title(track, "thread", outcome.task.id)
        yield event(track, "program", outcome.started_at, outcome.finished_at, calls=len(outcome.calls))
