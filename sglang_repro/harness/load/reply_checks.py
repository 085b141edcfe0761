"""Finds replies that are not what was asked for, which would make a system look faster than it is."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from sglang_repro.harness.load.client_load import NOTICEABLE_S
from sglang_repro.harness.load.driver import Repeat
from sglang_repro.lang.backends.constraints import IgnoredConstraint, breaks_constraint
from sglang_repro.protocol import Generation, SamplingParams
from sglang_repro.results.record import WarningKind

# The end of text and a stop are tokens that no chunk shows, and a character may take several.
UNSEEN_TOKENS, LEAST_CHUNKS_A_TOKEN = 3, 0.85
MOST_UNEQUAL_SHARE = 0.02


class RunWarning(NamedTuple):
    kind: WarningKind
    text: str
    """It quotes no prompt or output, which may be private."""


def does_unequal_work(repeat: Repeat) -> bool:
    """Whether more than a stray reply was shorter or longer than was asked for."""
    unequal = sum(any(one.kind == "unequal work" for one in check_reply(*asked)) for asked in repeat.asked)
    return unequal > MOST_UNEQUAL_SHARE * len(repeat.asked)


def check_reply(sampling: SamplingParams, call: Future[Generation]) -> Iterator[RunWarning]:
    if not call.done() or call.cancelled():
        return
    error = call.exception()
    if isinstance(error, IgnoredConstraint) or (not error and breaks_constraint(call.result(), sampling)):
        text = "the system ignored the regex or json_schema: the output breaks its pattern."
        yield RunWarning("ignored constraint", text)
    if not error:
        if not sampling.is_constrained:
            for fault in _length_faults(sampling, call.result()):
                yield RunWarning("unequal work", f"the system {fault}: unequal work.")
        yield from (RunWarning("stream", text) for text in _stream_faults(call.result()))


def _length_faults(sampling: SamplingParams, reply: Generation) -> Iterator[str]:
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


def _stream_faults(reply: Generation) -> Iterator[str]:
    if (came := reply.delivery) is None or came.tokens <= UNSEEN_TOKENS:
        return
    if not came.seconds and (came.chunks <= 1 or came.waited_s > NOTICEABLE_S):
        yield "the output came in one chunk: TTFT is that of its last token, and there is no TPOT."
    elif not came.is_counted and came.chunks + UNSEEN_TOKENS < LEAST_CHUNKS_A_TOKEN * came.tokens:
        yield "chunks held several tokens, with no running count: TTFT may be too long, and TPOT too short."
