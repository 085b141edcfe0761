"""No client stalls or starves the others."""

import io
import json
import socket
import threading
from contextlib import ExitStack, suppress
from unittest import mock

import httpx2
import pytest
from PIL import Image

import sglang_repro as sgl
from sglang_repro.inputs import images
from sglang_repro.runtime.core.output_stream import OutputStream
from sglang_repro.runtime.serving import limits
from sglang_repro.runtime.serving.bodies import CompletionBody
from tests.support.engines import assert_nothing_held, greedy
from tests.support.servers import posted, serving, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
USER = {"role": "user", "content": "a"}
# Megabytes of events, for little work.
WORDY = {"text": "~" * 150, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}


def picture(side=32):
    Image.new("RGB", (side, side)).save(file := io.BytesIO(), "PNG")
    return images.data_url(file.getvalue())


@pytest.fixture(scope="module")
def engine(tiny_model):
    with sgl.Engine(tiny_model) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, max_body_bytes=2**25) as url, httpx2.Client(base_url=url, timeout=60) as client:
        yield client


@pytest.fixture
def hold(monkeypatch):
    """Makes a function's first call wait until it is let go."""
    reached, resume, calls = threading.Event(), threading.Event(), []

    def patch(owner, name):
        function = getattr(owner, name)

        def held(*arguments, **options):
            calls.append(arguments)
            if not reached.is_set():
                reached.set()
                resume.wait(60)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, held)
        return reached, resume, calls

    yield patch
    resume.set()


@pytest.mark.parametrize(
    ("path", "make_body", "cause"),
    [
        (CHAT, lambda: {"messages": [{}] * 10**6}, "limit of 262,144 values"),
        (CHAT, lambda: {"messages": [{}] * 10**5}, "messages.0.role"),
        (CHAT, lambda: {"messages": [USER] * 5000}, "far too long"),
        (
            CHAT,
            lambda: {"messages": [USER], "logprobs": True, "top_logprobs": 20, "n": 99, "max_tokens": 999},
            "1,048,576",
        ),
        (TEXT, lambda: {"prompt": "\\", "stop": [0.5] * 300_000}, "limit of 262,144 values"),
        (TEXT, lambda: {"prompt": '[{"\\' * 300_000}, "characters, far more than fit"),
        (TEXT, lambda: {"prompt": [0] * (2**22 + 1)}, "limit of 4,194,304 values"),
        (TEXT, lambda: {"prompt": [5] * 5000}, "too long for the model's context"),
        (TEXT, lambda: SHORT | {"stream_options": dict.fromkeys(range(999), 1)}, "limit of 256 fields"),
        (TEXT, lambda: {"prompt": [5] * 2100, "echo": True, "logprobs": 20, "n": 32}, "1,048,576 log-prob"),
        (
            "/generate",
            lambda: WORDY | {"text": "~" * 2100, "sampling_params": {"n": 32}},
            "1,048,576 log-prob",
        ),
        ("/generate", lambda: {"text": ["a"] * 1024, "sampling_params": {"n": 128}}, "131072 prompts"),
        ("/generate", lambda: {"text": ["a"] * 1024, "image_data": "not even read"}, "text only"),
        ("/generate", lambda: {"text": "a", "sampling_params": {"top_p": 10**400}}, "top_p"),
    ],
)
def test_past_a_limit_the_refusal_states_it(http, path, make_body, cause):
    refused = http.post(path, content=json.dumps(make_body()))
    assert refused.status_code in (400, 413)
    assert cause in refused.json()["error"]["message"]


def test_a_chat_without_a_length_ends_at_the_limit_on_log_probabilities(http, monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.serving.chat.MAX_LOGPROBS", 30)
    body = {"messages": [USER], "logprobs": True, "top_logprobs": 2, "n": 2, "ignore_eos": True}
    assert http.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 10


def test_others_are_served_while_a_large_body_is_parsed(http, hold):
    reached, _, _ = hold(CompletionBody, "places")
    with posted(http.base_url, TEXT, SHORT | {"user": "a" * 10**5}):
        assert reached.wait(60)
        assert http.post(TEXT, json=SHORT, timeout=30).is_success


@pytest.mark.parametrize(
    ("path", "body"),
    [(TEXT, {"prompt": ["a" * 3000] * 500}), ("/score", {"text": "a" * 3000, "choices": ["b" * 9] * 600})],
)
def test_a_batch_is_given_up_half_tokenised_when_its_client_goes(engine, hold, path, body):
    reached, resume, calls = hold(engine.inputs.__class__, "_encode")
    with serving(engine, max_queue=600, max_body_bytes=2**21) as url:
        with posted(url, path, body):
            assert reached.wait(60)
        wait_until(lambda: httpx2.post(url + TEXT, json=SHORT | {"n": 101, "max_tokens": 0}).is_success)
        calls.clear()
        resume.set()
        # It waits for the same thread.
        httpx2.post(url + TEXT, json={"prompt": [[-1]] * 500, "user": "a" * 10**4}, timeout=60)
    assert not calls


def test_what_was_prepared_for_a_client_that_has_gone_is_cancelled(engine, hold):
    reached, resume, _ = hold(engine.inputs.__class__, "_encode")
    with (
        serving(engine, max_queue=1) as url,
        mock.patch.object(OutputStream, "cancel", autospec=True, side_effect=OutputStream.cancel) as cancel,
    ):
        with posted(url, TEXT, SHORT | {"regex": "a|b"}):
            assert reached.wait(60)
        wait_until(lambda: httpx2.post(url + TEXT, json={"prompt": [-1]}).status_code == 400)
        resume.set()
        wait_until(lambda: cancel.called)


def test_streams_that_are_never_read_hold_no_places(engine):
    body = WORDY | {"sampling_params": greedy(8, n=4), "stream": True}
    with serving(engine, max_queue=4) as url, posted(url, "/generate", body) as unread:
        unread.recv(1, socket.MSG_PEEK)
        wait_until(lambda: httpx2.post(url + TEXT, json=SHORT | {"n": 4}).is_success, patience_s=15)


def test_a_client_that_stops_reading_is_dropped_and_its_work_ends(http, engine, monkeypatch):
    monkeypatch.setattr(limits, "STALL_S", 0.1)
    before = engine.stats()["forward_passes"]
    with posted(
        http.base_url, "/generate", WORDY | {"sampling_params": greedy(3900), "stream": True}
    ) as unread:
        wait_until(lambda: engine.stats()["forward_passes"] > before and not engine.stats()["running"])
        with suppress(ConnectionResetError):
            assert b"[DONE]" not in unread.makefile("rb").read()
    assert engine.stats()["forward_passes"] < before + 3900
    assert_nothing_held(engine)


def test_a_body_that_stops_coming_gets_408(http, monkeypatch):
    monkeypatch.setattr(limits, "STALL_S", 0.1)
    with posted(http.base_url, TEXT, SHORT, missing_bytes=1) as stalled:
        assert stalled.makefile().read().split()[1] == "408"


def test_large_bodies_share_a_budget_and_small_ones_pass(engine, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BODIES", 1)
    large = SHORT | {"user": "a" * 70_000}
    with serving(engine, max_body_bytes=10**5) as url, httpx2.Client(base_url=url) as http:
        with ExitStack() as clients:

            def is_refused():  # The one that is held may itself be the second to come.
                clients.enter_context(posted(url, TEXT, large, missing_bytes=1))
                return http.post(TEXT, json=large).status_code == 429

            wait_until(is_refused)
            assert http.post(TEXT, json=SHORT).is_success
        wait_until(lambda: http.post(TEXT, json=large).is_success)


def test_a_shared_image_is_read_once_and_pixels_are_limited(tiny_vision_model, monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.serving.service.MAX_PIXELS", 2000)
    body = {"text": ["<image>"] * 8, "sampling_params": greedy(1)}
    with sgl.Engine(tiny_vision_model) as engine, serving(engine) as url:
        for shared in (picture(), [picture()] * 8):
            assert len(httpx2.post(f"{url}/generate", json=body | {"image_data": shared}).json()) == 8
        refused = httpx2.post(f"{url}/generate", json=body | {"image_data": [picture(), picture(33)] * 4})
    assert "limit of 2,000 pixels" in refused.json()["error"]["message"]
