"""What makes a repeat's figures less than they seem: the system, the stream, or the harness itself."""

from collections import Counter
from collections.abc import Iterator

from sglang_repro.harness.load.client_load import bottleneck
from sglang_repro.harness.load.driver import Repeat
from sglang_repro.harness.load.reply_checks import RunWarning, check_reply


def warnings_of(repeat: Repeat, in_flight: int) -> Iterator[tuple[object, RunWarning]]:
    """Each warning with its topic. A run shows only the first warning of each topic."""
    found = Counter(one for sampling, call in repeat.asked for one in check_reply(sampling, call))
    for warning, count in found.items():
        yield warning, RunWarning(warning.kind, f"In {count} of {len(repeat.asked)} calls, {warning.text}")
    retried, seconds_in = repeat.work.get("retried_calls"), repeat.seconds_in
    if lost := repeat.work.get("lost_replicas"):
        text = f"Replicas lost: {lost}. Calls made again elsewhere: {retried}."
        yield repeat.started_at, RunWarning("retries", text)
    elif retried:
        cost = f"the {seconds_in['retries']:.2f} s" if "retries" in seconds_in else "the time"
        text = f"Calls retried: {retried}. Latencies include {cost} they lost."
        yield repeat.started_at, RunWarning("retries", text)
    if seconds := seconds_in.get("refusals"):
        text = f"Latencies include {seconds:.2f} s spent learning which fields the server refuses."
        yield "refusals", RunWarning("retries", text)
    if repeat.timed_out:
        yield "cut", RunWarning("time cap", f"time_cap cut it short, after {len(repeat.outcomes)} programs.")
    if reason := bottleneck(repeat, in_flight):
        text = f"The client was the bottleneck, so the system may be faster than this: {reason}."
        yield "client", RunWarning("client", text)
