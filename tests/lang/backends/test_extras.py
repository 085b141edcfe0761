"""What goes to an API beyond a prompt: tools, adapters and penalties. And what it calls its model."""

import pytest

import sglang_repro as sgl
from sglang_repro.inputs.checkpoint import DEFAULT_MODEL
from sglang_repro.lang.backends.openai_server import UNNAMED, MeasuredServer
from sglang_repro.protocol import Origin, SamplingParams, SessionTurn
from tests.lang.backends.scripted_api import chunk, refusal, scripted_api, words
from tests.support.servers import scripted_server

TOOL = {"type": "function", "function": {"name": "find", "parameters": {}}}
CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
TURNS = (
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Oslo", "tool_call_id": "1"},
)
AGENT = sgl.GenerateRequest("", messages=(*TURNS, {"role": "assistant", "content": ""}), tools=(TOOL,))


def ask(respond, *requests):
    with (
        scripted_api(respond) as (url, bodies),
        sgl.OpenAI("m", base_url=url, stream=True, max_retries=0) as api,
    ):
        return [api.submit_generate(one).result() for one in requests], bodies, api.info().warnings


def test_tools_go_as_tools():
    _, (body,), _ = ask(lambda _: words(1), AGENT)
    assert (body["tools"], body["messages"], "tool_choice" in body) == ([TOOL], list(TURNS), False)


def test_a_server_without_a_tool_parser_still_gets_the_tools():
    def respond(body):
        return (
            words(1) if body.get("tool_choice") == "none" else refusal(400, '"auto" tool choice needs a flag')
        )

    _, bodies, _ = ask(respond, AGENT, AGENT)
    assert [body["tools"] for body in bodies] == [[TOOL]] * 3


@pytest.mark.parametrize("status", [400, 500])
def test_a_server_that_refuses_tools_gets_them_as_text_and_that_is_said(status):
    _, bodies, warnings = ask(
        lambda body: refusal(status, "tools need a flag") if "tools" in body else words(1), AGENT, AGENT
    )
    messages = bodies[-1]["messages"]
    assert [one["role"] for one in messages] == ["system", "user", "assistant", "user"]
    assert (len(bodies), "find" in messages[0]["content"], "as text" in warnings[-1]) == (3, True, True)


def test_extras_go_by_the_apis_names_or_are_refused_by_name():
    sampling = SamplingParams(min_new_tokens=2, logit_bias=((5, -1.0),), min_p=0.1, stop_token_ids=(7,))
    request = sgl.GenerateRequest("a", sampling, origin=Origin(lora_path="law", cache_salt="acme"))
    _, (body,), _ = ask(lambda _: words(2), request)
    sent = {"min_tokens": 2, "logit_bias": {"5": -1.0}, "min_p": 0.1, "stop_token_ids": [7]}
    assert body.items() >= (sent | {"model": "law", "lora_path": "law", "cache_salt": "acme"}).items()
    with pytest.raises(sgl.Unsupported, match="session"):
        ask(lambda _: words(1), sgl.GenerateRequest("a", session=SessionTurn("s")))


def test_reasoning_is_kept_apart_from_the_text():
    events = [chunk(reasoning_content="Hm, "), chunk(reasoning="so."), chunk(content="Yes", finish="stop")]
    (reply,), _, _ = ask(lambda _: events, AGENT)
    assert (reply.reasoning, reply.text) == ("Hm, so.", "Yes")


@pytest.mark.parametrize(
    ("asked", "listed", "answered", "sent", "named"),
    [
        (DEFAULT_MODEL, ["theirs"], DEFAULT_MODEL, "theirs", "theirs"),
        (DEFAULT_MODEL, None, "theirs", DEFAULT_MODEL, "theirs"),
        (DEFAULT_MODEL, None, DEFAULT_MODEL, DEFAULT_MODEL, UNNAMED),
        ("b", ["a", "b"], "b", "b", "b"),
        ("b", ["a"], "b", "b", "a"),
    ],
)
def test_a_result_names_the_servers_own_model(asked, listed, answered, sent, named):
    models = []

    def respond(path, body):
        if path == "/models":
            return (200, {"data": [{"id": name} for name in listed]}) if listed else (404, "")
        models.append(body["model"])
        return 200, {"model": answered, **chunk("a", "stop", 1)}

    with scripted_server(respond) as url, MeasuredServer(asked, base_url=url) as api:
        api.submit_generate(sgl.GenerateRequest("a")).result()
        assert (models, api.info().model["path"]) == ([sent], named)
        assert (api.token_usage.prompt_tokens, api.token_usage.completion_tokens) == (5, 1)


def test_only_flush_url_flushes_and_a_failed_flush_is_an_error():
    paths = []
    with scripted_server(lambda path, _: (paths.append(path) or 200 if path == "/flush" else 404, "")) as url:
        for flush_url, cache in ((None, "warm"), (f"{url}/flush", "flushed")):
            with sgl.OpenAI("m", base_url=url, flush_url=flush_url) as api:
                api.flush_cache()
                assert api.info().details["cache"] == cache
        with sgl.OpenAI("m", base_url=url, flush_url=f"{url}/no") as api, pytest.raises(sgl.BackendError):
            api.flush_cache()
    assert paths == ["/flush"]
