"""Replies and errors as OpenAI's API describes them, and whose fault an error is."""

import json
import shutil

import httpx2
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import sglang_repro as sgl
from sglang_repro.runtime.features import sessions
from sglang_repro.runtime.serving.message_reader import MessageReader
from sglang_repro.runtime.serving.responses_body import ResponsesBody
from sglang_repro.serve import take_texts
from tests.support.servers import events, serving

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TOOL = {"type": "function", "name": "f", "parameters": {"type": "object", "properties": {}}}


def bodies(text="The fox"):
    return {
        CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": 6},
        TEXT: {"prompt": text, "max_tokens": 6},
        RESPONSES: {"input": text, "max_output_tokens": 6},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 6}},
        "/score": {"text": text, "choices": [" a"]},
    }


class Breakable(sgl.SchedulePolicy):
    def priority(self, sequence, cached_tokens):
        return 0

    def on_admit(self, sequence):
        if sequence.origin.tenant == "unlucky":
            raise ValueError("a bug")


@pytest.fixture(scope="module")
def http(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("shapes") / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "temperature": 0.5, "top_p": 7}')
    with (
        sgl.Engine(folder, schedule=Breakable) as engine,
        serving(engine, served_model="owner/name") as url,
        httpx2.Client(base_url=url, timeout=60) as client,
    ):
        yield client


def post(http, path, **fields):
    return http.post(path, content=json.dumps(bodies()[path] | fields))


def response_events(reply):
    sent = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]
    assert [one["sequence_number"] for one in sent] == list(range(len(sent)))
    for one in sent:
        TypeAdapter(ResponseStreamEvent).validate_python(one)
    return sent


def test_replies_have_every_required_key(http):
    """The client's types let a key that may be null be absent, so those are listed here."""
    chat = post(http, CHAT, logprobs=True).json()
    (choice,) = ChatCompletion.model_validate(chat).choices
    assert {"content", "refusal"} <= choice.message.model_fields_set & choice.logprobs.model_fields_set
    for chunk in events(post(http, CHAT, stream=True, stream_options={"include_usage": True})):
        assert "usage" in ChatCompletionChunk.model_validate(chunk).model_fields_set
    assert "logprobs" in Completion.model_validate(post(http, TEXT).json()).choices[0].model_fields_set

    response = post(http, RESPONSES, metadata={"a": "\ud800"}).json()
    assert response["metadata"] == {"a": "\ud800"}
    assert response.keys() >= {"error", "incomplete_details", "instructions", "temperature", "top_p"}
    assert Response.model_validate(response | {"metadata": {}}).output[0].content[0].logprobs == []
    for fields in ({}, {"tools": [TOOL], "tool_choice": "required", "max_output_tokens": 60}):
        assert response_events(post(http, RESPONSES, stream=True, **fields))[0]["response"]["metadata"] == {}


def test_a_model_is_found_by_its_name(http):
    for name in ("owner/name", "owner%2Fname"):
        assert Model.model_validate(http.get(f"/v1/models/{name}").json()).id == "owner/name"
    missing = http.get("/v1/models/owner/other")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "model_not_found")
    assert post(http, TEXT, model="any").json()["model"] == "owner/name"


def test_the_models_own_settings_are_the_defaults_of_openais_routes_alone(http):
    def texts(**fields):
        return {choice["text"] for choice in post(http, TEXT, n=8, seed=0, **fields).json()["choices"]}

    assert texts() == texts(temperature=0) == texts(top_k=None)
    assert len(texts(top_k=-1)) > 1
    assert post(http, RESPONSES).json()["temperature"] == 0.5
    native = post(http, "/generate", sampling_params={"n": 8, "seed": 0, "max_new_tokens": 6}).json()
    assert len({one["text"] for one in native}) > 1


@pytest.mark.parametrize("characters", [5000, 500_000])
def test_too_long_a_prompt_has_its_code(http, characters):
    ids = [5] * 5000
    for path, body in [
        *bodies("~" * characters).items(),
        (TEXT, {"prompt": ids}),
        ("/generate", {"input_ids": ids}),
    ]:
        reply = http.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded"), path


def test_a_bug_is_never_the_clients_400(http, monkeypatch):
    unlucky = {"origin": {"tenant": "unlucky"}}
    assert {post(http, path, **unlucky).status_code for path in bodies()} == {500}
    assert events(post(http, CHAT, stream=True, **unlucky))[-1]["error"]["type"] == "server_error"
    assert (
        response_events(post(http, RESPONSES, stream=True, **unlucky))[-1]["error"]["type"] == "server_error"
    )
    not_a_number = TOOL | {"parameters": {"default": float("nan")}}
    assert post(http, RESPONSES, tools=[not_a_number]).status_code == 400
    monkeypatch.setattr(MessageReader, "read", lambda *_: int("a bug"))
    assert {post(http, path).status_code for path in (CHAT, RESPONSES)} == {500}


def test_a_newcomer_to_full_sessions_is_told_to_come_back(http, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 0)
    reply = http.post("/open_session")
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")


def test_refusals_and_thoughts_in_any_number_of_parts_are_taken_back():
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "In short."}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text} for text in "ab"]},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    (message,) = ResponsesBody.from_fields({"input": items}).messages
    expected = {"role": "assistant", "reasoning_content": "a\n\nb", "content": "No."}
    assert message.plain() == expected | {"<image>": [], "<video>": []}


@pytest.mark.parametrize(
    "text", ["12345e678", "inf", "007", "true", "1_000", "null", "???", "${a}", "a,b=[c]"]
)
def test_a_key_and_a_name_are_taken_as_written_and_kept_from_hydra(text):
    arguments = [f"api_key={text}", "port=0", f"++served_model='{text}'"]
    assert take_texts(arguments) == (["port=0"], {"api_key": text, "served_model": text})
