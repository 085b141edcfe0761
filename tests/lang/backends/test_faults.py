"""Remote back ends against a server that misbehaves."""

import asyncio
import json
import threading

import pytest

import sglang_repro as sgl
from tests.support.servers import scripted_server

ABOUT = {
    "system": {"version": "0", "dtype": "float32", "kernels": "cpu", "model": {}},
    "chat_template": {"source": None, "special_tokens": {}},
}
# The other requests of a back end. A program's end may or may not be told before the back end is shut down.
NOT_CALLS = {"/get_model_info": ABOUT, "/end_program": {}}
META = {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1, "finish_reason": {"type": "stop"}}
# It fits both protocols.
REPLY = {
    "text": "ok",
    "output_ids": [1],
    "meta_info": META,
    "choices": [{"text": "ok", "finish_reason": "stop"}],
}
UNFINISHED = REPLY | {"meta_info": META | {"finish_reason": None}, "choices": [{"text": "ok"}]}


@pytest.fixture(params=["endpoint", "openai"])
def run_against(request):
    def run(respond, program, settings=None, **options):
        def routed(path, body):
            return (200, NOT_CALLS[path]) if path in NOT_CALLS else respond(body)

        with scripted_server(routed) as url:
            is_ours = request.param == "endpoint"
            with (
                sgl.RuntimeEndpoint(url, **options)
                if is_ours
                else sgl.OpenAI("m", base_url=url, **options) as api
            ):
                state = program.run(backend=api, **settings or {})
                state.sync()
                return state

    return run


@sgl.function
def ask(s):
    s += "a" + sgl.gen("x")


def test_a_plain_text_500_in_one_fork_is_raised_by_join(run_against):
    never = threading.Event()

    def respond(body):
        if "bad" in json.dumps(body):
            return 500, "the disk is on fire"
        never.wait(60)
        return 200, REPLY

    @sgl.function
    def forked(s):
        forks = s.fork(2)
        forks += ["slow" + sgl.gen(), "bad" + sgl.gen()]
        forks.join()

    with pytest.raises(sgl.BackendError, match="HTTP 500: the disk is on fire"):
        run_against(respond, forked, max_retries=0)
    never.set()


def test_a_retry_waits_as_long_as_the_server_asks(run_against, monkeypatch):
    replies, waits, sleep = [(429, "busy", ("Retry-After", "37")), (200, REPLY)], [], asyncio.sleep

    async def noted(seconds, *args):
        waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", noted)
    assert run_against(lambda _: replies.pop(0), ask)["x"] == "ok"
    assert max(waits) == 37


def test_retries_end(run_against):
    calls = []
    with pytest.raises(sgl.BackendError, match="HTTP 429"):
        run_against(
            lambda body: calls.append(body) or (429, "busy", ("Retry-After", "0")), ask, max_retries=1
        )
    assert len(calls) == 2


def test_a_silent_server_times_out(run_against):
    never = threading.Event()
    with pytest.raises(sgl.BackendError, match="Timeout"):
        run_against(lambda _: never.wait(60) and (200, REPLY), ask, timeout=0.1, max_retries=0)
    never.set()


def test_a_running_program_is_told_of_a_shutdown():
    with scripted_server(lambda *_: api.shutdown() or (200, REPLY)) as url:
        api = sgl.OpenAI("m", base_url=url)
        with pytest.raises(RuntimeError, match="the back end has been shut down"):
            ask.run(backend=api).sync()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [('data: {"error": {"message": "out of memory"}}\n\n', "out of memory"), ("", "finish")],
)
def test_a_stream_that_fails_after_two_tokens_is_a_failure(run_against, ending, cause):
    stream = f"data: {json.dumps(UNFINISHED)}\n\n" * 2 + ending
    with pytest.raises(sgl.BackendError, match=cause):
        run_against(lambda _: (200, stream), ask, {"stream": True})


def test_an_api_that_ignores_what_it_does_not_know_is_found_out():
    with scripted_server(lambda *_: (200, REPLY)) as url, sgl.OpenAI("m", base_url=url) as api:
        with pytest.raises(sgl.Unsupported, match="ignored the regex"):
            ask.run(backend=api, regex=r"\d+")
        with pytest.raises(sgl.Unsupported, match="echoes"):
            sgl.function(lambda s: s.__iadd__("a" + sgl.select("x", ["b"]))).run(backend=api)
        assert ask.run(backend=api).get_meta_info("x")["prompt_tokens"] is None
        assert "prompt_tokens" not in api.stats()
