"""`OpenAI` against servers that spell the API their own way, or that stall and hang up."""

import asyncio
import re
import time

import pytest

import sglang_repro as sgl
from sglang_repro.harness.systems.environment import allow_connections
from tests.lang.backends.scripted_api import chunk, forever, refusal, scripted_api, usage, wire, words


@sgl.function
def ask(s, is_chat=False):
    s += sgl.user("a") + sgl.assistant(sgl.gen("x", 4)) if is_chat else "a" + sgl.gen("x", 4)


def test_max_completion_tokens_goes_to_a_model_that_rejects_max_tokens():
    def respond(body):
        if "max_tokens" in body and "messages" in body:
            return refusal(400, "'max_tokens' is not supported with this model")
        return chunk("ok", "stop")

    with scripted_api(respond) as (url, bodies), sgl.OpenAI("m", base_url=url) as api:
        assert [ask.run(is_chat, backend=api)["x"] for is_chat in (True, True, False)] == ["ok"] * 3
        assert (api.stats()["retried_calls"], api.timings()["refusals"] > 0) == (0, True)
    assert [body.get("max_completion_tokens") for body in bodies] == [None, 4, 4, None]


@pytest.mark.parametrize("written", [(" so", [" so"]), ("", ["<end>"]), ("", [""]), ("", [])])
def test_select_is_scored_by_a_server_that_must_write_a_token(written):
    def respond(body):
        if not body["max_tokens"]:
            return refusal(400, "max_tokens must be positive")
        choices = []
        for index, prompt in enumerate(body["prompt"]):
            tokens = re.findall(r" ?\w+", prompt) * bool(body["logprobs"]) + written[1]
            chances = [{" Paris": -1.0, " Rome": -3.0}.get(token, -9.0) for token in tokens]
            logprobs = {"tokens": tokens, "token_logprobs": chances}
            choices.append({"index": index, "text": prompt + written[0], "logprobs": logprobs})
        return {"choices": choices}

    program = sgl.function(lambda s: s.__iadd__("It is" + sgl.select("x", [" Rome", " Paris"])))
    with scripted_api(respond) as (url, _), sgl.OpenAI("m", base_url=url) as api:
        assert program.run(backend=api).get_meta_info("x")["normalized_prompt_logprobs"] == [-3, -1]


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("known", ["regex", "structured_outputs", "guided_regex"])
def test_the_regex_goes_in_the_field_that_the_server_knows(known, is_strict):
    def respond(body):
        if is_strict and (unknown := {"regex", "structured_outputs", "guided_regex"} & body.keys() - {known}):
            return refusal(400, f"Unknown field: {max(unknown)}")
        return chunk("42" if body.get(known) in (r"\d+", {"regex": r"\d+"}) else "no", "stop")

    with scripted_api(respond) as (url, bodies), sgl.OpenAI("m", base_url=url) as api:
        assert [ask.run(backend=api, regex=r"\d+")["x"] for _ in range(2)] == ["42", "42"]
    assert len(bodies) == 2 + 2 * is_strict


@pytest.mark.parametrize("message", ["no", "bad stream_options", "continuous_usage_stats is not implemented"])
def test_a_server_without_running_counts_still_gives_its_totals(message):
    def respond(body):
        return words(4) if body["stream_options"] == {"include_usage": True} else refusal(400, message)

    with scripted_api(respond) as (url, _), sgl.OpenAI("m", base_url=url, stream=True) as api:
        assert ask.run(backend=api).get_meta_info("x")["completion_tokens"] == 4


def test_a_refusal_of_the_call_itself_teaches_nothing():
    def respond(body):
        return refusal(400, "the regex is not valid") if body["regex"] == "(" else chunk("4", "stop")

    with scripted_api(respond) as (url, bodies), sgl.OpenAI("m", base_url=url) as api:
        with pytest.raises(ValueError, match="not valid"):
            ask.run(backend=api, regex="(")
        ask.run(backend=api, regex="4")
    assert bodies[-1].keys() == bodies[0].keys()


@pytest.mark.parametrize(
    ("constraint", "start", "other"),
    [({"regex": "[0-9]{9}é"}, "12\ufffd", "12 or"), ({"json_schema": "{}"}, ' {"a', "Sure")],
)
def test_an_output_that_its_length_cut_must_be_the_start_of_a_match(constraint, start, other):
    texts = [other, start]
    with (
        scripted_api(lambda _: chunk(texts.pop(), "length")) as (url, _),
        sgl.OpenAI("m", base_url=url) as api,
    ):
        assert ask.run(backend=api, **constraint)["x"] == start
        with pytest.raises(sgl.Unsupported, match="ignored the regex"):
            ask.run(backend=api, **constraint)


def test_a_match_of_a_regex_may_hold_a_stop():
    with scripted_api(lambda _: chunk("Paris.", "stop")) as (url, _), sgl.OpenAI("m", base_url=url) as api:
        assert ask.run(backend=api, regex=r"\w+\.", stop_regex="[.]")["x"] == "Paris."


async def open_after_the_end(_):
    yield wire(words(4))
    await forever()


@pytest.mark.parametrize(
    "respond",
    [
        open_after_the_end,
        lambda _: chunk(" a a a a", "length", 4),
        lambda _: [chunk(content=" a a a a"), chunk(finish="tool_calls"), usage(4)],
    ],
    ids=["left open", "not streamed", "a tool call"],
)
def test_a_call_is_finished(respond):
    with scripted_api(respond) as (url, _), sgl.OpenAI("m", base_url=url, stream=True, timeout=30) as api:
        assert (ask.run(backend=api)["x"], api.stats()["output_tokens"]) == (" a a a a", 4)


@pytest.mark.parametrize("filler", [None, ": ping\n\n", 'data: {"choices": [{"delta": {}}]}\n\n', " "])
def test_the_time_out_is_for_progress_and_the_call_is_not_sent_again(filler):
    async def stall():
        while True:
            yield await asyncio.sleep(0.01, filler)

    with (
        scripted_api(lambda _: stall() if filler else forever()) as (url, bodies),
        sgl.OpenAI("m", base_url=url, stream=filler != " ", timeout=0.2) as api,
    ):
        with pytest.raises(sgl.BackendError, match="no progress"):
            ask.run(backend=api)
        assert (len(bodies), api.stats()["retried_calls"]) == (1, 0)


def test_tokens_keep_a_call_alive_past_its_time_out():
    async def one_by_one(_):
        for event in words(4):
            yield await asyncio.sleep(0.01, wire([event]).removesuffix("data: [DONE]\n\n"))

    tokens = []
    with scripted_api(one_by_one) as (url, _), sgl.OpenAI("m", base_url=url, timeout=1000) as api:
        api._loop.time = lambda: time.monotonic() + 600 * len(tokens)
        assert api.submit_generate(sgl.GenerateRequest("a"), tokens.append).result().text == " a" * 4


def test_a_hang_up_is_retried_only_on_a_connection_that_had_been_idle():
    replies = [None, chunk("ok", "stop"), None, chunk("ok", "stop")]
    with scripted_api(lambda _: replies.pop(0)) as (url, _), sgl.OpenAI("m", base_url=url) as api:
        with pytest.raises(sgl.BackendError, match="Disconnected"):
            ask.run(backend=api)
        assert [ask.run(backend=api)["x"] for _ in range(2)] == ["ok", "ok"]
        assert api.stats()["retried_calls"] == 1


def test_over_1024_calls_are_in_flight_at_once():
    everyone = asyncio.Barrier(1030)

    async def respond(_):
        await everyone.wait()
        return chunk("ok", "stop")

    allow_connections(2 * 1030)
    with scripted_api(respond) as (url, _), sgl.OpenAI("m", base_url=url, timeout=60) as api:
        calls = [api.submit_generate(sgl.GenerateRequest("a")) for _ in range(1030)]
        assert {call.result().text for call in calls} == {"ok"}
