"""What a program asks of another server is what runs there, or it is refused."""

import json
from dataclasses import replace

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionFields

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, Origin, SamplingParams, Usage
from tests.lang.backends.scripted_api import chunk, refusal, scripted_api, usage
from tests.support.servers import serving

TEXT = GenerateRequest("a", SamplingParams(temperature=0))
CHAT = replace(TEXT, messages=({"role": "user", "content": "a"}, {"role": "assistant", "content": ""}))
NEUTRAL = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0}


def ask(respond, *requests, owner=None):
    with scripted_api(respond, owner) as (url, bodies), sgl.OpenAI("m", base_url=url) as api:
        return [api.submit_generate(one).result() for one in requests], bodies, api.info()


def sampled(request=TEXT, **settings):
    return replace(request, sampling=SamplingParams(**settings))


def lenient(_):
    return chunk("ok", "stop", 1)


def as_openai(message):
    def respond(body):
        known = ChatFields if "messages" in body else CompletionFields
        unknown = sorted(body.keys() - known.__annotations__.keys())
        return refusal(400, message.format(first=unknown[0], all=unknown)) if unknown else lenient(body)

    return respond


def test_no_setting_is_left_to_the_models_defaults():
    _, bodies, _ = ask(lenient, TEXT, CHAT)
    assert all(body.items() >= (NEUTRAL | {"temperature": 0}).items() for body in bodies)


@pytest.mark.parametrize("call", [TEXT, CHAT])
@pytest.mark.parametrize(
    ("message", "tries"), [("Not known: {all}", 2), ("Not known: {first}", 4), ("No", 2)]
)
def test_a_strict_server_is_spared_only_what_asks_for_nothing(call, message, tries):
    _, bodies, info = ask(as_openai(message), call, call)
    assert (len(bodies), NEUTRAL.keys() - bodies[-1].keys()) == (
        tries + 1,
        {"top_k", "min_p", "repetition_penalty"},
    )
    assert "refuses top_k, min_p, repetition_penalty" in info.warnings[-1]
    for asked in ({"top_k": 5}, {"min_p": 0.1}, {"repetition_penalty": 1.1}):
        with pytest.raises(ValueError, match="HTTP 400"):
            ask(as_openai(message), call, sampled(call, **asked))


def test_the_refusal_of_one_setting_costs_no_other():
    def respond(body):
        if "structured_outputs" in body:
            return refusal(400, "no")
        return refusal(422, "`top_p` must be below 1") if body.get("top_p") == 1 else lenient(body)

    _, bodies, _ = ask(respond, sampled(regex="ok"), sampled(top_p=0.5))
    assert bodies[-1].items() >= (NEUTRAL | {"top_p": 0.5}).items()


@pytest.mark.parametrize(("owner", "sign"), [("vllm", -1), ("sglang", 1)])
def test_the_higher_priority_goes_first(owner, sign):
    priorities = (5, 1, 0, -2)
    _, bodies, _ = ask(
        lenient, *(replace(TEXT, origin=Origin(priority=one)) for one in priorities), owner=owner
    )
    assert tuple(sign * body["priority"] for body in bodies) == priorities


def test_our_own_server_takes_a_priority_as_it_is(tiny_model):
    class Noting(sgl.SchedulePolicy):
        def priority(self, sequence, cached_tokens):
            seen.add(sequence.priority)
            return 0

    seen = set()
    with (
        sgl.Engine(tiny_model, schedule=Noting) as engine,
        serving(engine) as url,
        sgl.OpenAI("m", base_url=f"{url}/v1") as api,
    ):
        api.submit_generate(replace(sampled(max_new_tokens=1), origin=Origin(priority=5))).result()
    assert seen - {0} == {5}


@pytest.mark.parametrize(
    ("owner", "call", "named"),
    [
        (None, replace(TEXT, origin=Origin(priority=1)), "priority"),
        ("llamacpp", replace(TEXT, origin=Origin(priority=1)), "priority"),
        ("llamacpp", replace(TEXT, origin=Origin(cache_salt="a")), "cache_salt"),
        ("llamacpp", replace(TEXT, origin=Origin(lora_path="a")), "lora_path"),
        ("llamacpp", sampled(repetition_penalty=1.1), "repetition_penalty"),
        ("llamacpp", sampled(stop_token_ids=(1,)), "stop_token_ids"),
        ("vllm", sampled(stop_regex=("x",)), "stop_regex"),
        (None, sampled(stop_regex=("k",)), "stop_regex"),
        (None, sampled(min_new_tokens=2), "min_tokens"),
    ],
)
def test_what_a_lenient_server_passes_over_is_refused(owner, call, named):
    with pytest.raises(sgl.Unsupported, match=named):
        ask(lenient, call, owner=owner)


def test_a_schema_is_strict_and_the_output_is_held_to_it():
    call = sampled(CHAT, json_schema=json.dumps({"type": "object", "required": ["a"]}))
    _, (body,), _ = ask(lambda _: chunk('{"a": 1}', "stop"), call)
    assert body["response_format"]["json_schema"]["strict"] is True
    with pytest.raises(sgl.Unsupported, match="ignored the regex or json_schema"):
        ask(lambda _: chunk('{"b": 1}', "stop"), call)


def test_a_schema_that_refers_to_an_address_fetches_nothing():
    with scripted_api(lenient, "vllm") as (url, _):
        schema = {"not": {"$ref": f"{url}/models"}}  # If that were fetched, no output would be valid.
        (reply,), _, _ = ask(lambda _: chunk("1", "stop"), sampled(json_schema=json.dumps(schema)))
    assert reply.text == "1"


def test_a_count_that_is_left_out_is_0_from_a_server_that_counts():
    hit = usage(1, prompt_tokens_details={"cached_tokens": 4})
    counts = [usage(1), hit, usage(1), {"usage": {"prompt_tokens": 5, "total_tokens": 5}}, {}]
    replies, _, _ = ask(lambda _: chunk("", "stop") | counts.pop(0), *[TEXT] * 5)
    expected = [Usage(5, None, 1), Usage(5, 4, 1), Usage(5, 0, 1), Usage(5, 0, 0), Usage()]
    assert [reply.usage for reply in replies] == expected


def test_a_templates_variables_go_to_a_chat_api_or_into_the_template(tiny_model):
    variables = {"preamble": "Hush. "}
    _, bodies, _ = ask(lenient, CHAT, replace(CHAT, chat_template_kwargs=variables))
    assert [body.get("chat_template_kwargs") for body in bodies] == [None, variables]
    with scripted_api(lenient) as (url, _), sgl.OpenAI("m", base_url=url, tokenizer=str(tiny_model)) as api:
        text = api.render_chat(CHAT.messages[:1], add_generation_prompt=True, chat_template_kwargs=variables)
    assert text == "<s>Hush. user: a</s>assistant: "
