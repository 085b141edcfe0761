"""Streams of every shape. The times are given, so the figures are exact."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_repro.harness.load.driver import Outcome, Repeat
from sglang_repro.harness.measure.metrics import measure
from sglang_repro.harness.measure.warnings import warnings_of
from sglang_repro.lang.backends.openai_wire import ReplyReader
from sglang_repro.lang.backends.streams import EventParser
from sglang_repro.protocol import CallRecord, SamplingParams, Usage, finished
from tests.lang.backends.scripted_api import chunk, usage

ROLE, CALL = chunk(role="assistant", content=""), chunk(tool_calls=[{"function": {"arguments": "{"}}])
WORD, END = chunk(content=" a"), chunk(finish="length")


def pieces(whole, cuts):
    return [whole[a:b] for a, b in pairwise([0, *sorted(cut % (len(whole) + 1) for cut in cuts), None])]


CUTS = st.lists(st.integers(0, 10_000), max_size=30)


@settings(max_examples=60)
@given(
    text=st.text(st.sampled_from('a é\n\r"}:\u2028😀')),
    token_cuts=CUTS,
    byte_cuts=CUTS | st.just(range(2000)),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    start=st.sampled_from(["", "\ufeff"]),
    between=st.sampled_from(["", "\n", "\n: ping\n\n", "\nevent: message\nid: 1\n"]),
    field=st.sampled_from(["data:", "data: "]),
    indent=st.sampled_from([None, 1]),
    end=st.sampled_from(["", "\n\ndata: [DONE]", "\n\ndata: [DONE]\n\n"]),
)
def test_a_stream_cut_in_any_way_gives_the_same_text_and_counts(
    text, token_cuts, byte_cuts, newline, start, between, field, indent, end
):
    units = text.encode("utf-16-le")  # So that a cut may fall between the halves of an emoji.
    parts = pieces([units[at : at + 2] for at in range(0, len(units), 2)], token_cuts)
    deltas = [chunk(content=b"".join(part).decode("utf-16-le", "surrogatepass")) for part in parts]
    events = [ROLE, *deltas, END, usage(7, prompt_tokens_details={"cached_tokens": 2})]
    written = [json.dumps(event, indent=indent, ensure_ascii=False) for event in events]
    stream = f"\n{between}".join(field + one.replace("\n", f"\n{field}") for one in written)
    sent = (start + stream + end).replace("\n", newline).encode(errors="backslashreplace")
    parser, reader = EventParser(), ReplyReader()
    for received in [*filter(None, pieces(sent, byte_cuts)), b""]:
        for event in () if parser.is_done else parser.feed(received):
            reader.add(event, 1.0)
    reply = reader.generation()
    assert (reply.text, reply.finish_reason, reply.usage) == (text, "length", Usage(5, 2, 7))


def paced(*events):
    """The first token at 10, and then one every 2."""
    return [(10 + 2 * number, event) for number, event in enumerate(events)]


SHAPES = {
    "a role first": ([(1, ROLE), *paced(*[WORD] * 5), (18, END)], 5, 2, None),
    "a role with a count": ([(1, ROLE | usage(0)), *paced(*[WORD] * 5), (18, END)], 5, 2, None),
    **{
        name: ([(1, ROLE), *paced(*[chunk(**{name: "hm"})] * 20, WORD, WORD), (52, END)], 22, 2, None)
        for name in ("reasoning_content", "reasoning")
    },
    "tool calls": ([(1, ROLE), *paced(*[CALL] * 9), (26, chunk(finish="tool_calls"))], 9, 2, None),
    "a late finish": ([*paced(*[WORD] * 5), (90, END)], 5, 2, None),
    "an end of text": (paced(*[WORD] * 5, chunk(finish="stop")), 6, 2, None),
    "half a character first": (
        paced(chunk(count=1), chunk("é", count=2), chunk(" a", "length", 3)),
        3,
        2,
        None,
    ),
    "11 of 20, counted": ([*paced(*(chunk(" a", count=n) for n in range(11, 21))), (28, END)], 20, 2, None),
    "11 of 20, in one read": ([*[(10, WORD)] * 10, *paced(*[WORD] * 10), (28, END)], 20, 2, None),
    "11 of 20, not counted": ([*paced(*[WORD] * 10), (28, END)], 20, 18 / 19, "chunks held several"),
    "all in one": ([(10, chunk(" a" * 20, "length", 20))], 20, None, "one chunk"),
    "held back by a proxy": ([*[(10, WORD)] * 20, (10, END)], 20, None, "one chunk"),
}


def timed(events, last):
    reader = ReplyReader()
    for at, event in [*events, (99, {"choices": [], **last})]:
        reader.add(event, at)
    reply = reader.generation()
    asked = [(SamplingParams(reply.usage.output_tokens), finished(reply))]
    repeat = Repeat([Outcome(None, {}, [CallRecord(reply, 0, 99)], 0, 99, None)], 0, False, {}, asked=asked)
    metrics = measure(repeat, None, None)["metrics"]
    warnings = [warning.text for _, warning in warnings_of(repeat, 1)]
    return metrics["ttft_s"]["mean"], metrics["tpot_s"]["mean"], warnings


@pytest.mark.parametrize(("events", "total", "tpot", "warning"), SHAPES.values(), ids=SHAPES)
def test_timing(events, total, tpot, warning):
    *times, warnings = timed(events, usage(total))
    assert times == [10, tpot]
    assert [warning in one for one in warnings] == [True] * bool(warning)


def test_reasoning_that_was_never_sent_came_before_the_first_token():
    last = usage(105, completion_tokens_details={"reasoning_tokens": 100})
    assert timed([*paced(*[WORD] * 5), (18, END)], last) == (10, 2, [])
