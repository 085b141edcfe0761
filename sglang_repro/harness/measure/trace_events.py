"""A run's timeline in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from sglang_repro.harness.load.driver import Repeat
from sglang_repro.harness.measure.call_lines import phases

Event = dict[str, Any]
STEP_WORK = ("tokens", "sequences", "operations", "bytes")


class Timeline:
    """A repeat shows as a process. Each replica's steps have a track, and each program has some."""

    def __init__(self, repeat: Repeat, number: int) -> None:
        self._repeat, self._process = repeat, number + 1

    def events(self) -> Iterator[Event]:
        yield self._title(1, "process", f"repeat {self._process}")
        replicas = 1 + max((span.replica for span in self._repeat.spans), default=0)
        yield from self._steps([f"replica {n}" if replicas > 1 else "engine" for n in range(replicas)])
        yield from self._calls(count(replicas + 1))
        for sample in self._repeat.server_samples:
            values = {name: value for name, value in sample.items() if value is not None}
            if (at := values.pop("at")) >= self._repeat.started_at:  # A search has had earlier runs.
                yield self._counter("server", at, values)

    def _counter(self, source: str, at: float, values: Mapping[str, Any]) -> Event:
        return {"ph": "C", "pid": self._process, "name": source, "ts": self._micros(at), "args": values}

    def _steps(self, names: list[str]) -> Iterator[Event]:
        yield from (self._title(track, "thread", name) for track, name in enumerate(names, 1))
        for span in self._repeat.spans:
            if span.tokens or span.finished_at > span.started_at:  # Simulated planning takes no time.
                work = {name: getattr(span, name) for name in STEP_WORK if span.tokens}
                yield self._slice(span.replica + 1, span.name, span.started_at, span.finished_at, work)
            if span.counters:
                yield self._counter(names[span.replica], span.started_at, span.counters)

    def _calls(self, tracks: Iterator[int]) -> Iterator[Event]:
        """Slices on a track must nest, so a program gets as many tracks as it had calls at once."""
        for outcome in self._repeat.outcomes:
            yield self._title(first := next(tracks), "thread", outcome.task.id)
            calls = sorted(outcome.calls, key=lambda call: call.started_at)
            yield self._slice(
                first, "program", outcome.started_at, outcome.finished_at, {"calls": len(calls)}
            )
            busy_until = {first: outcome.started_at}
            for call in calls:
                track = next((one for one, until in busy_until.items() if until <= call.started_at), None)
                if track is None:
                    yield self._title(track := next(tracks), "thread", outcome.task.id)
                busy_until[track], service = call.finished_at, call.reply.service
                details = {"turn": call.origin.turn, "replica": service and service.replica}
                yield self._slice(
                    track, "call", call.started_at, call.finished_at, details | vars(call.reply.usage)
                )
                yield from (self._slice(track, *phase, {}) for phase in phases(call))

    def _slice(self, track: int, name: str, start: float, end: float, details: Mapping[str, Any]) -> Event:
        times = {"ts": self._micros(start), "dur": self._micros(end) - self._micros(start)}
        return {"ph": "X", "pid": self._process, "tid": track, "name": name, **times, "args": details}

    def _title(self, track: int, kind: str, name: str) -> Event:
        return {"ph": "M", "pid": self._process, "tid": track, "name": f"{kind}_name", "args": {"name": name}}

    def _micros(self, time: float) -> int:
        return round((time - self._repeat.started_at) * 1e6)
