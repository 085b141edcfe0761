"""Each call's line in calls.jsonl: when it got how far, and where its time went."""

from collections.abc import Iterator

from sglang_repro.harness.load.driver import Repeat
from sglang_repro.harness.load.latency import first_token_at, token_gaps
from sglang_repro.protocol import CallRecord
from sglang_repro.results.record import CallLine, Phase


def call_lines(repeat: Repeat, number: int) -> Iterator[CallLine]:
    def since_start(time: float | None) -> float | None:
        return None if time is None else time - repeat.started_at

    for outcome in repeat.outcomes:
        for call in outcome.calls:
            service, usage, gaps = call.reply.service, call.reply.usage, token_gaps(call)
            seconds = dict.fromkeys(("queue", "prefill", "transfer", "preempted", "decode"), 0.0)
            for phase, start, end in phases(call):
                seconds[phase] += end - start
            yield {
                "program": outcome.task.id,
                "repeat": number,
                "turn": call.origin.turn,
                "replica": service and service.replica,
                "prefill_replica": service and service.prefill_replica,
                "arrival_s": call.started_at - repeat.started_at,
                "admission_s": since_start(service and service.changes[0]),
                "first_token_s": since_start(first_token_at(call)),
                "end_s": call.finished_at - repeat.started_at,
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "output_tokens": usage.output_tokens,
                "preemptions": service and len(service.changes) // 2,
                "max_itl_s": float(gaps.max()) if len(gaps) else None,
                **{f"{phase}_s": service and total for phase, total in seconds.items()},  # type: ignore[typeddict-item]
            }


def phases(call: CallRecord) -> Iterator[tuple[Phase, float, float]]:
    """A call's phases in order, each with its start and end. None if the system reports no admission."""
    if (service := call.reply.service) is None:
        return
    admitted_at, *changes = service.changes
    waits: list[tuple[Phase, float, float]] = [("queue", call.started_at, admitted_at)]
    waits += [("preempted", start, end) for start, end in zip(changes[::2], changes[1::2], strict=True)]
    if service.transfer:
        waits.append(("transfer", *service.transfer))
    waits.sort(key=lambda wait: wait[1])
    first = call.finished_at if (at := first_token_at(call)) is None else at
    for wait, until in zip(waits, [*(start for _, start, _ in waits[1:]), call.finished_at], strict=True):
        yield wait
        if (start := wait[2]) < first:
            yield "prefill", start, min(first, until)
        if until > first:
            yield "decode", max(start, first), until
