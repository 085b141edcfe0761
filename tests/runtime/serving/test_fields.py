"""The engine's sampling keys, reasoning, adapters, salts and sessions, as the routes pass them on."""

import httpx2
import pytest

import sglang_repro as sgl
from sglang_repro.protocol import Origin
from tests.support.checkpoints import (
    byte_level_tokenizer,
    sentencepiece_tokenizer,
    write_adapter,
    write_checkpoint,
)
from tests.support.engines import greedy
from tests.support.servers import events, serving

CHAT, TEXT, NATIVE, RESPONSES = "/v1/chat/completions", "/v1/completions", "/generate", "/v1/responses"
ASK = [{"role": "user", "content": "The fox"}]
SHORT = {"temperature": 0, "ignore_eos": True}
PLAIN = {
    CHAT: {"messages": ASK, "max_tokens": 12, **SHORT},
    TEXT: {"prompt": "The fox", "max_tokens": 12, **SHORT},
    RESPONSES: {"input": "The fox", "max_output_tokens": 12, **SHORT},
    NATIVE: {"text": "The fox", "sampling_params": greedy(12)},
    "/score": {"text": "The fox", "choices": [" jumps"]},
}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with sgl.Engine(tiny_model, reasoning_parser="deepseek-r1") as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as url, httpx2.Client(base_url=url, timeout=60) as client:
        yield client


def post(http, path, **fields):
    response = http.post(path, json=PLAIN.get(path, {}) | fields)
    assert response.status_code == 200, response.text
    return events(response) if fields.get("stream") else response.json()


@pytest.mark.parametrize(
    "settings",
    [
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.2},
        {"logit_bias": {"70": 100}},
        {"stop_token_ids": list(range(340)), "min_tokens": 3},
        {"stop_regex": "."},
        {"min_p": 1, "temperature": 9},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_sampling_key_does_what_it_does_in_python(http, engine, settings):
    def text(**more):
        return engine.generate("The fox", greedy(12, seed=0) | more, reasoning_parser=None)["text"]

    assert post(http, TEXT, **settings)["choices"][0]["text"] == text(**settings)
    assert text(**settings) != text(**dict(list(settings.items())[1:]))


def test_thinking_comes_apart_from_the_answer(http):
    raw = post(http, CHAT, separate_reasoning=False)["choices"][0]["message"]
    message = post(http, CHAT)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (raw["content"].strip(), "")
    assert "reasoning_content" not in raw
    deltas = [chunk["choices"][0]["delta"] for chunk in post(http, CHAT, stream=True)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == message["reasoning_content"]
    (item,) = post(http, RESPONSES)["output"]
    assert item["content"] == [{"type": "reasoning_text", "text": message["reasoning_content"]}]
    assert "reasoning_content" not in post(http, NATIVE)
    assert post(http, NATIVE, reasoning_parser="deepseek-r1")["reasoning_content"]


def test_a_required_call_follows_the_thinking(tmp_path):
    model = write_checkpoint(tmp_path, make_tokenizer=thinking_tokenizer, vocab_size=341)
    tools = [{"type": "function", "name": "now"}]
    fields = {"tools": tools, "tool_choice": "required", "max_output_tokens": 200, "ignore_eos": False}
    fields |= {"logit_bias": {"340": 100}}  # It ends its thinking at once.
    with sgl.Engine(model, reasoning_parser="deepseek-r1") as engine, serving(engine) as url:
        response = httpx2.post(url + RESPONSES, json=PLAIN[RESPONSES] | fields, timeout=60).json()
    assert [(item["name"], item["arguments"]) for item in response["output"]] == [("now", "{}")]


def thinking_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(
        [f"<unused{number}>" for number in range(tokenizer.get_vocab_size(), 340)] + ["</think>"]
    )
    return tokenizer


@pytest.mark.parametrize("path", PLAIN)
def test_each_route_passes_on_the_salt_and_the_origin(http, engine, monkeypatch, path):
    def cached(salt):
        reply = post(http, path, cache_salt=f"{path}{salt}", origin={"tenant": salt})
        usage = reply.get("usage") or reply.get("meta_info") or reply
        return (usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage)[
            "cached_tokens"
        ]

    seen, prepare, score = [], engine.prepare, engine.submit_score
    monkeypatch.setattr(engine, "prepare", lambda batch, **how: seen.extend(batch) or prepare(batch, **how))
    monkeypatch.setattr(engine, "submit_score", lambda request: seen.append(request) or score(request))
    assert [bool(cached(salt)) for salt in "aab"] == [False, True, False]
    assert [request.origin for request in seen] == [
        Origin(tenant=name, cache_salt=path + name) for name in "aab"
    ]


def test_an_adapter_is_a_field_or_a_models_name(tiny_model, tmp_path):
    write_adapter(tmp_path, tiny_model)
    with (
        sgl.Engine(tiny_model, kernels="reference", lora_paths={"sql": tmp_path}) as engine,
        serving(engine, served_model="base") as url,
        httpx2.Client(base_url=url, timeout=60) as http,
    ):
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["base", "sql"]
        plain, adapted = (
            engine.generate("The fox", greedy(12), lora_path=one)["text"] for one in (None, "sql")
        )
        assert plain != adapted == post(http, NATIVE, lora_path="sql")["text"]
        for path in (TEXT, CHAT, RESPONSES):
            for misspelt in ("sqll", "base:sqll"):
                refusal = http.post(path, json=PLAIN[path] | {"model": misspelt})
                assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "model_not_found")
        assert http.get("/v1/models/sql").json()["parent"] == "base"
        for fields in ({"lora_path": "sql"}, {"model": "sql"}, {"model": "base:sql"}):
            reply = post(http, TEXT, **fields)
            assert (reply["model"], reply["choices"][0]["text"]) == ("sql", adapted)
        assert post(http, CHAT, model="sql")["choices"] != post(http, CHAT)["choices"]
        scores = [post(http, "/score", lora_path=one)["input_token_logprobs"] for one in (None, "sql")]
        assert scores[0] != scores[1]
        for fields in ({"model": "base:other"}, {"model": "sql", "lora_path": "other"}):
            assert "other'" in http.post(TEXT, json=PLAIN[TEXT] | fields).json()["error"]["message"]


def test_a_session_is_opened_continued_branched_and_closed(http):
    session = http.post("/open_session", json={"capacity_of_str_len": 100}).json()
    first = post(http, NATIVE, session_params={"id": session})
    post(http, NATIVE, text=" sleeps", session_params={"id": session})
    branch = post(
        http, NATIVE, text=" jumps", session_params={"id": session, "rid": first["meta_info"]["id"]}
    )
    assert branch["text"] == post(http, NATIVE, text=f"The fox{first['text']} jumps")["text"]
    assert post(http, "/close_session", session_id=session) == post(http, "/end_program", program="a") == {}
    assert "no session" in http.post(NATIVE, json=PLAIN[NATIVE] | {"session_params": {"id": session}}).text
    assert http.post("/open_session").json() not in (session, "")


def test_the_server_says_what_it_runs(http, engine):
    info = http.get("/get_server_info").json()
    assert info == http.get("/server_info").json()
    assert (info["max_total_num_tokens"], info["reasoning_parser"]) == (
        engine.stats()["kv_tokens"],
        "deepseek-r1",
    )


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "limit of 1,024 ids"),
        (NATIVE, {"sampling_params": [{"stop_token_ids": [1] * 1025}]}, "limit of 1,024 ids"),
        (TEXT, {"logit_bias": {"99999": 1}}, "vocabulary"),
        (TEXT, {"cache_salt": "a" * 1025}, "at most 1024"),
        (NATIVE, {"cache_salt": ["a" * 1025]}, "cache_salt"),
        (NATIVE, {"splices": [[0, 0, 1]], "hint": True}, "hint does not support splices"),
        (NATIVE, {"splices": [[0, 1, 2]] * 257}, "at most 256"),
        (NATIVE, {"splices": [[3, 2, 99]]}, "out of order"),
        (NATIVE, {"text": ["ab", "cd"], "splices": [[0, 1, 2]]}, "one prompt"),
        (NATIVE, {"origin": {"turn": -1}}, "origin.turn"),
        (CHAT, {"origin": {"hints": {"tool": "a" * 1024}}}, "origin.hints"),
        (NATIVE, {"reasoning_parser": "other"}, "not known"),
        ("/close_session", {"session_id": "other"}, "no session"),
    ],
)
def test_what_is_past_a_limit_or_wrong_is_refused_by_name(http, path, fields, cause):
    refused = http.post(path, json=PLAIN.get(path, {}) | fields)
    assert (refused.status_code, cause in refused.text) == (400, True), refused.text


def test_a_sessions_history_counts_towards_the_limit_on_logprobs(http, monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.serving.service.MAX_LOGPROBS", 100)
    echo = PLAIN[NATIVE] | {"return_logprob": True, "logprob_start_len": 0}
    assert http.post(NATIVE, json=echo).status_code == 200
    assert (
        "limit of 100"
        in http.post(NATIVE, json=echo | {"session_params": {"id": post(http, "/open_session")}}).text
    )


def test_a_text_can_go_without_its_bos(tmp_path):
    with (
        sgl.Engine(write_checkpoint(tmp_path, make_tokenizer=sentencepiece_tokenizer)) as engine,
        serving(engine) as url,
        httpx2.Client(base_url=url, timeout=60) as http,
    ):
        post(http, NATIVE, hint=True, add_special_tokens=False)
        assert engine.stats()["computed_tokens"] == len(engine.tokenizer.encode("The fox")) - 1
        for path, usage in ((TEXT, "usage"), (NATIVE, "meta_info"), ("/score", None)):
            replies = (post(http, path, add_special_tokens=flag) for flag in (None, False))
            usual, bare = (reply.get(usage, reply)["prompt_tokens"] for reply in replies)
            assert bare == usual - 1
