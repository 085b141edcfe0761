"""What real clients send is served, and what would change the answer is refused by name."""

import httpx2
import pytest

import sglang_repro as sgl
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint
from tests.support.engines import greedy
from tests.support.servers import events, serving

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
USER = {"role": "user", "content": "The fox"}
SHORT = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
PLAIN = {
    CHAT: {"messages": [USER], **SHORT},
    TEXT: {"prompt": "The fox", **SHORT},
    NATIVE: {"text": "The fox", "sampling_params": greedy(4)},
}


@pytest.fixture(scope="module")
def http(tiny_model):
    with sgl.Engine(tiny_model) as engine, serving(engine) as url, httpx2.Client(base_url=url) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"metadata": {"a": "b"}, "store": True, "user": "a", "safety_identifier": "a"}),
        (CHAT, {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "service_tier": "auto"}),
        (CHAT, {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "functions": []}),
        (CHAT, {"modalities": ["text"], "prediction": {"type": "content", "content": "a"}, "audio": None}),
        (CHAT, {"stream_options": {"include_usage": None, "include_obfuscation": False}}),
        (CHAT, {"messages": [USER | {"cache_control": {"type": "ephemeral"}}]}),
        (CHAT, {"messages": [USER | {"provider_specific_fields": {"refusal": None}, "tool_calls": None}]}),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": False, "echo": False}),
        (TEXT, {"max_tokens": None, "max_completion_tokens": 4, "stop": None}),
        (TEXT, {"repetition_penalty": 1.0, "logprobs": None, "top_k": 0, "request_id": "a"}),
        (TEXT, {"n": 2, "best_of": 2, "logit_bias": {}, "frequency_penalty": 0, "use_beam_search": False}),
        (NATIVE, {"return_routed_experts": False, "return_hidden_states": False, "lora_path": None}),
        (NATIVE, {"rid": "a", "image_data": [], "sampling_params": greedy(4, no_stop_trim=False)}),
    ],
)
def test_a_field_that_cannot_change_the_answer_is_served(http, path, fields):
    plain, reply = (http.post(path, json=PLAIN[path] | more).json() for more in ({}, fields))
    assert reply["text"] == plain["text"] if path == NATIVE else reply["choices"][0] == plain["choices"][0]


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (TEXT, "tool_choice", "required"),
        (CHAT, "reasoning_effort", "high"),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "web_search_options", {}),
        (CHAT, "functions", [{"name": "a"}]),
        (CHAT, "echo", True),
        (TEXT, "best_of", 2),
        (TEXT, "bad_words", ["a"]),
        (TEXT, "include_stop_str_in_output", True),
        (NATIVE, "return_routed_experts", True),
    ],
)
def test_a_field_that_would_is_refused_by_name(http, path, name, value):
    refused = http.post(path, json=PLAIN[path] | {name: value})
    assert refused.status_code == 400
    assert refused.json()["error"]["message"].startswith(f"{name} is not implemented")


def test_each_chunk_can_carry_the_usage_so_far(http):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = PLAIN[TEXT] | {"stream": True, "stream_options": options, "logprobs": 0}
    *chunks, last = events(http.post(TEXT, json=body))
    tokens = 0
    for chunk in chunks:
        tokens += len(chunk["choices"][0]["logprobs"]["tokens"])
        assert chunk["usage"]["completion_tokens"] == tokens
    assert last["usage"]["completion_tokens"] == tokens == 4


def test_a_turn_is_opened_or_continued_and_not_both(http):
    def ask(**fields):
        return http.post(CHAT, json=PLAIN[CHAT] | fields).json()

    opened, closed, continued = (
        ask(**fields)["usage"]["prompt_tokens"]
        for fields in ({}, {"add_generation_prompt": False}, {"continue_final_message": True})
    )
    assert opened > closed == continued + 1
    assert "only one of" in ask(add_generation_prompt=True, continue_final_message=True)["error"]["message"]


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, sentencepiece_tokenizer])
def test_each_token_and_alternative_has_its_own_bytes(make_tokenizer, tmp_path):
    model = write_checkpoint(tmp_path, make_tokenizer=make_tokenizer)
    body = PLAIN[CHAT] | {"logprobs": True, "top_logprobs": 5}
    with sgl.Engine(model) as engine, serving(engine) as url:
        emoji, free = (
            httpx2.post(url + CHAT, json=body | more).json()["choices"][0]
            for more in ({"regex": "[😀-😏]"}, {"max_tokens": 12})
        )
    entries = emoji["logprobs"]["content"]
    assert [one["bytes"] for one in entries] == [[byte] for byte in emoji["message"]["content"].encode()]
    assert len({tuple(other["bytes"]) for other in entries[-1]["top_logprobs"]}) == 5
    for entry in free["logprobs"]["content"]:
        assert entry["top_logprobs"][0]["bytes"] == entry["bytes"]
