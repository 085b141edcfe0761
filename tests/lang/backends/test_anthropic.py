"""Replay through Anthropic's Messages API, against a stand-in that follows its documentation."""

import json

import pytest

import sglang_repro as sgl
from sglang_repro.lang.backends.anthropic import Anthropic, body_of
from sglang_repro.protocol import ContextLengthExceeded, GenerateRequest
from tests.lang.backends.scripted_api import refusal, scripted_api
from tests.support.commands import call, read_result

MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def events(reason="max_tokens"):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
    return [
        {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
        {"type": "ping"},
        *[{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a"}}] * 2,
        {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {"input_tokens": None, "output_tokens": 2},
        },
        {"type": "message_stop"},
    ]


async def named(listed):
    for one in listed:
        yield f"event: {one['type']}\ndata: {json.dumps(one)}\n\n"


def test_a_log_of_that_api_is_sent_as_it_was_logged(tmp_path):
    use = {"type": "tool_use", "id": "toolu_a", "name": "look", "input": {"at": "it"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_a", "content": [text("Seen")], **MARK}
    logged = {
        "max_tokens": 2,
        "tools": [{"name": "look", "description": "Looks", "input_schema": {"type": "object"}, **MARK}],
        "system": [text("Rules", **MARK), text("The time")],
        "messages": [
            {"role": "user", "content": [text("Look")]},
            {"role": "assistant", "content": [text("I will"), use]},
            {"role": "user", "content": [result, text("And?")]},
        ],
    }
    (tmp_path / "log.jsonl").write_text(json.dumps(logged | {"model": "old"}))
    with scripted_api(lambda _: named(events())) as (url, bodies):
        server = ["system=anthropic", f"system.base_url={url}", "system.served_model=new"]
        done = call(
            "run", *server, "workload=trace", "workload.path=log.jsonl", "repeats=1", "out=out", cwd=tmp_path
        )
    assert done.returncode == 0, done.stderr
    assert bodies[-1] == logged | {"model": "new", "stream": True}
    counts = read_result(tmp_path / "out")[0]["counts"]
    assert [counts[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")] == [100, 60, 2]


def test_what_other_logs_have_and_the_api_refuses_is_mended():
    asking = {
        "role": "assistant",
        "content": " ",
        "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{"}}],
    }
    turns = [
        {"role": "user", "content": "Q"},
        *[asking, {"role": "tool", "tool_call_id": "a", "content": ""}] * 2,
    ]
    _, *blocks = (turn["content"] for turn in body_of(GenerateRequest("", messages=tuple(turns)))["messages"])
    assert [one.get("id") or one["tool_use_id"] for (one,) in blocks] == ["a", "a", "toolu_1", "toolu_1"]
    assert blocks[0][0]["input"] == {}


@pytest.mark.parametrize(
    ("respond", "kind", "cause"),
    [
        (
            lambda _: refusal(400, "prompt is too long: 9 tokens > 8 maximum"),
            ContextLengthExceeded,
            "too long",
        ),
        (lambda _: named(events("refusal")), sgl.BackendError, "stop_reason=refusal"),
        (
            lambda _: named([{"type": "error", "error": {"type": "overloaded_error"}}]),
            sgl.BackendError,
            "overloaded",
        ),
    ],
)
def test_a_call_that_fails_says_why(respond, kind, cause):
    with scripted_api(respond) as (url, _), Anthropic("m", url) as backend, pytest.raises(kind, match=cause):
        backend.submit_generate(GenerateRequest("Q")).result()


def test_an_overloaded_api_is_asked_again():
    replies = iter([refusal(529), named(events("end_turn"))])
    with scripted_api(lambda _: next(replies)) as (url, _), Anthropic("m", url) as backend:
        reply = backend.submit_generate(GenerateRequest("Q")).result()
        assert (reply.text, reply.finish_reason, backend.count_retries()) == ("aa", "stop", 1)
