import asyncio
import gc
import re
import socket
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, Origin, SamplingParams
from tests.support.commands import call
from tests.support.engines import assert_nothing_held, greedy
from tests.support.servers import events, paused, posted, server_process, serving, wait_until


@pytest.fixture
def http(tiny_engine):
    with serving(tiny_engine, max_queue=4, max_body_bytes=2000) as url, httpx2.Client(base_url=url) as client:
        yield client


def test_generate_is_the_engines_own(http, tiny_engine):
    body = {"text": ["The fox", "The dog"], "sampling_params": greedy(5)}
    expected = [result["text"] for result in tiny_engine.generate(body["text"], greedy(5))]
    assert [result["text"] for result in http.post("/generate", json=body).json()] == expected
    latest = {
        event["index"]: event["text"]
        for event in events(http.post("/generate", json=body | {"stream": True}))
    }
    assert [latest[0], latest[1]] == expected


def test_metrics_and_flushing(http):
    def gauges():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {family.name.removeprefix("sglang_"): family.samples[0].value for family in families}

    for _ in range(2):
        http.post("/generate", json={"input_ids": [5, 6, 7, 8], "sampling_params": greedy(1)})
    now = gauges()
    assert (now["cache_hit_rate"], now["queue_length"], now["kv_pool_usage"]) == (3 / 8, 0, 0)
    assert now["kv_evictable_tokens"] == 4
    assert http.post("/flush_cache").status_code == http.get("/health").status_code == 200
    assert gauges()["kv_evictable_tokens"] == 0


def test_template_arguments_reach_the_template(http):
    def prompt_tokens(**arguments):
        body = {
            "messages": [{"role": "user", "content": "a"}],
            "max_tokens": 1,
            "chat_template_kwargs": arguments,
        }
        return http.post("/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    assert prompt_tokens(preamble="~~~") == prompt_tokens() + 3


def test_a_higher_priority_is_admitted_first(tiny_model):
    with sgl.Engine(tiny_model, kv_tokens=30) as engine:
        order = []
        with paused(engine):
            for priority in (0, 5, 2):
                request = GenerateRequest(
                    (priority + 9,) * 20, SamplingParams(4), origin=Origin(priority=priority)
                )
                engine.submit_generate(request).add_done_callback(lambda _, p=priority: order.append(p))
        wait_until(lambda: len(order) == 3)
    assert order == [5, 2, 0]


@pytest.mark.parametrize(
    ("path", "content", "status", "cause"),
    [
        ("/generate", b"{", 400, "not valid JSON"),
        ("/generate", b"[]", 400, "JSON object"),
        ("/generate", b'{"text": "a", "lora_path": "x"}', 400, "no adapter"),
        ("/generate", b'{"text": "\\ud800"}', 400, "not valid Unicode"),
        ("/generate", b'{"text": "a", "sampling_params": {"temperature": NaN}}', 400, "temperature"),
        ("/v1/completions", b'{"prompt": [99999]}', 400, "vocabulary"),
        ("/v1/completions", b'{"prompt": "a", "n": 5}', 413, "max_queue"),
        ("/generate", b" " * 2001, 413, "limit of 2000 bytes"),
        ("/chat/completions", b"{}", 404, "no route /chat/completions"),
    ],
)
def test_bad_requests(http, path, content, status, cause):
    response = http.post(path, content=content)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_a_body_without_a_stated_length_is_limited_too(http):
    assert http.post("/generate", content=iter([b" " * 1500] * 2)).status_code == 413


def test_a_full_queue_answers_429_while_the_engine_is_busy(http, tiny_engine):
    body = {"prompt": "a", "max_tokens": 1}
    with ThreadPoolExecutor(1) as pool, paused(tiny_engine):
        with http.stream("POST", "/v1/completions", json=body | {"n": 4, "stream": True}):
            refused = pool.submit(http.post, "/v1/completions", json=body).result()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: http.post("/v1/completions", json=body).status_code == 200)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "a", "sampling_params": greedy(4000)}),
        ("/generate", {"text": "a", "sampling_params": greedy(4000), "stream": True}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}),
    ],
)
def test_a_client_that_hangs_up_frees_its_request(http, tiny_engine, path, body):
    with posted(http.base_url, path, body):
        wait_until(lambda: tiny_engine.stats()["running"])
    wait_until(lambda: not tiny_engine.stats()["running"])
    assert tiny_engine.stats()["forward_passes"] < 4000
    assert_nothing_held(tiny_engine)


def test_health_fails_once_the_engine_is_shut_down(http, tiny_engine):
    tiny_engine.shutdown()
    for response in (http.get("/health"), http.post("/generate", json={"text": "a"})):
        assert (response.status_code, response.json()["error"]["type"]) == (503, "server_error")


def test_stopping_ends_each_request_with_an_error_and_logs_nothing(tiny_engine, monkeypatch, capfd):
    monkeypatch.setattr("sglang_repro.runtime.serving.server.GRACE_S", 0.1)
    with paused(tiny_engine), ExitStack() as clients:
        with serving(tiny_engine, max_queue=2) as url:
            calls = [
                clients.enter_context(
                    posted(url, "/v1/completions", {"prompt": "a", "stream": stream}, missing)
                )
                for stream, missing in [(False, 1), (False, 0), (True, 0)]
            ]
            calls[-1].recv(1, socket.MSG_PEEK)
        replies = [call.makefile().read() for call in calls]
    assert [reply.split()[1] for reply in replies] == ["503", "503", "200"]
    assert all(re.search(r'{"error": ?{"message": ?"the server is shutting down"', one) for one in replies)
    assert replies[-1].split()[-2:] == ["[DONE]", "0"]
    assert not capfd.readouterr().err


@pytest.mark.parametrize("kind", ["iterator", "async iterator", "future"])
def test_unfinished_work_keeps_its_engine_alive_and_no_longer(tiny_model, kind):
    engine = sgl.Engine(tiny_model)
    alive = weakref.ref(engine)
    if kind == "future":
        with paused(engine):
            work = engine.submit_generate(GenerateRequest("a", SamplingParams(20, ignore_eos=True)))
            del engine
        output = work.result().output_ids
    elif kind == "iterator":
        work = engine.generate("a", greedy(20), stream=True)
        del engine
        output = list(work)[-1]["output_ids"]
    else:

        async def read(start):
            work = await start
            gc.collect()
            return [update async for update in work][-1]["output_ids"]

        start = engine.async_generate("a", greedy(20), stream=True)
        del engine
        output = asyncio.run(read(start))
    assert len(output) == 20
    wait_until(lambda: alive() is None)


def test_the_command_serves_on_loopback_and_stops_on_a_signal(tiny_model, tmp_path):
    command = [sys.executable, "-m", "sglang_repro", "serve", f"model.path={tiny_model}"]
    with server_process(command, cwd=tmp_path) as (server, url):
        assert urlsplit(url).hostname == "127.0.0.1"
        assert httpx2.get(f"{url}/get_model_info").json()["model_path"] == str(tiny_model)
        second = call("serve", f"port={urlsplit(url).port}", cwd=tmp_path)
        (line,) = second.stderr.splitlines()
        assert "cannot listen" in line
    assert server.wait(60) == 130
    assert not list(tmp_path.iterdir())
