"""What makes a repeat's figures less than they seem: the system, the stream, or the harness itself."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from sglang_repro.harness.load.driver import Repeat
from sglang_repro.lang.backends.constraints import IgnoredConstraint, breaks_constraint
from sglang_repro.protocol import Generation, SamplingParams
from sglang_repro.results.record import WarningKind

# The end of text and a stop are tokens that no chunk shows, and a character may take several.
UNSEEN_TOKENS, LEAST_CHUNKS_A_TOKEN = 3, 0.85
MOST_UNEQUAL_SHARE = 0.02
# Delays below this are any machine's.
NOTICEABLE_S = 0.1
# Python runs on one core at a time, so the harness is at its limit when it nearly fills one.
MOST_BUSY_SHARE, LEAST_DURATION_S = 0.7, 0.25
# Of a repeat, for starting the programs that are to be in flight.
MOST_RAMP_SHARE, LEAST_RAMP_S = 0.1, 0.5


class Doubt(NamedTuple):
    kind: WarningKind
    text: str
    """It quotes no prompt or output, which may be private."""


def doubts(repeat: Repeat, in_flight: int, *, is_foreign: bool) -> Iterator[tuple[object, Doubt]]:
    """Each comes after a topic, which is equal for those that need to be said only once in a run."""
    found = Counter(one for sampling, call in repeat.asked if is_foreign for one in _of_call(sampling, call))
    for doubt, count in found.items():
        yield doubt, Doubt(doubt.kind, f"In {count} of {len(repeat.asked)} calls, {doubt.text}")
    retried, seconds_in = repeat.work.get("retried_calls"), repeat.seconds_in
    if lost := repeat.work.get("lost_replicas"):
        text = f"Replicas lost: {lost}. Calls made again elsewhere: {retried}."
        yield repeat.started_at, Doubt("retries", text)
    elif retried:
        cost = f"the {seconds_in['retries']:.2f} s" if "retries" in seconds_in else "the time"
        text = f"Calls retried: {retried}. Latencies include {cost} they lost."
        yield repeat.started_at, Doubt("retries", text)
    if seconds := seconds_in.get("refusals"):
        text = f"Latencies include {seconds:.2f} s spent learning which fields the server refuses."
        yield "refusals", Doubt("retries", text)
    if repeat.timed_out:
        yield "cut", Doubt("time cap", f"time_cap cut it short, after {len(repeat.outcomes)} programs.")
    if reason := bottleneck(repeat, in_flight):
        text = f"The client was the bottleneck, so the system may be faster than this: {reason}."
        yield "client", Doubt("client", text)


def does_unequal_work(repeat: Repeat) -> bool:
    """In more than a stray call."""
    unequal = sum(any(one.kind == "unequal work" for one in _of_call(*asked)) for asked in repeat.asked)
    return unequal > MOST_UNEQUAL_SHARE * len(repeat.asked)


def _of_call(sampling: SamplingParams, call: Future[Generation]) -> Iterator[Doubt]:
    if not call.done() or call.cancelled():
        return
    error = call.exception()
    if isinstance(error, IgnoredConstraint) or (not error and breaks_constraint(call.result(), sampling)):
        text = "the system ignored the regex or json_schema: the output breaks its pattern."
        yield Doubt("ignored constraint", text)
    if not error:
        if not sampling.is_constrained:
            for fault in _of_length(sampling, call.result()):
                yield Doubt("unequal work", f"the system {fault}: unequal work.")
        yield from (Doubt("stream", text) for text in _of_stream(call.result()))


def _of_length(sampling: SamplingParams, reply: Generation) -> Iterator[str]:
    written, limit = reply.usage.output_tokens, sampling.max_new_tokens
    is_short = reply.finish_reason == "stop" if written is None else written < limit
    if is_short and reply.finish_reason == "length":
        yield "cut the output short of max_tokens"
    elif is_short and sampling.ignore_eos and not sampling.stop:
        yield "ignored ignore_eos, and wrote fewer tokens than were asked for"
    elif (written or 0) > limit:
        yield "ignored max_tokens, and wrote more tokens than were asked for"
    if any(stop in reply.text for stop in sampling.stop):
        yield "ignored a stop, which is in the output"


def _of_stream(reply: Generation) -> Iterator[str]:
    if (came := reply.delivery) is None or came.tokens <= UNSEEN_TOKENS:
        return
    if not came.seconds and (came.chunks <= 1 or came.waited_s > NOTICEABLE_S):
        yield "the output came in one chunk: TTFT is that of its last token, and there is no TPOT."
    elif not came.is_counted and came.chunks + UNSEEN_TOKENS < LEAST_CHUNKS_A_TOKEN * came.tokens:
        yield "chunks held several tokens, with no running count: TTFT may be too long, and TPOT too short."


def bottleneck(repeat: Repeat, in_flight: int) -> str | None:
    if late := [seconds for seconds in repeat.late_s if seconds > NOTICEABLE_S]:
        return f"{len(late)} programs started up to {max(late):.1f} s late, with room for {in_flight} at once"
    if "client" not in repeat.seconds_in or repeat.interrupted or repeat.duration_s < LEAST_DURATION_S:
        return None
    if (share := max(repeat.cpu_s, repeat.seconds_in["client"]) / repeat.duration_s) > MOST_BUSY_SHARE:
        return f"it was busy for {min(share, 1):.0%} of the time"
    first = repeat.outcomes[:in_flight]
    ramp_s = max(outcome.started_at for outcome in first) - repeat.started_at
    if not repeat.late_s and ramp_s > max(MOST_RAMP_SHARE * repeat.duration_s, LEAST_RAMP_S):
        return f"it took {ramp_s:.1f} s to start {len(first)} programs"
    return None
