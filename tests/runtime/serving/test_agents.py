"""Tools on the chat and responses routes, through the `openai` package, with random weights."""

import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

import sglang_repro as sgl
from tests.support.servers import serving


def function(name, **properties):
    return {
        "name": name,
        "parameters": {"type": "object", "properties": properties, "required": list(properties)},
    }


def with_definition(name, definition):
    tool = function(name, value={"$ref": "#/$defs/Value"})
    tool["parameters"] |= {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "$defs": {"Value": definition},
    }
    return tool


FUNCTIONS = [
    function(
        "weather",
        city={"type": "string", "maxLength": 6},
        days={"type": "integer", "minimum": 1, "maximum": 9},
    ),
    with_definition("switch", {"type": "boolean"}),
    with_definition("paint", {"enum": ["red", "gr}en"]}),
    {"name": "now"},
]
TOOLS = [{"type": "function", "function": one} for one in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **one} for one in FUNCTIONS]
ASK = [{"role": "user", "content": "The fox"}]
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with sgl.Engine(tiny_model) as engine:
        yield engine


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as url:
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def chat(client, **fields):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": ASK, "tools": TOOLS, "seed": 0} | fields
    )


def named(name):
    return {"type": "function", "function": {"name": name}}


def fitting_names(choices):
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    for call in calls:
        schema = next(one for one in FUNCTIONS if one["name"] == call.name).get("parameters", {"const": {}})
        jsonschema.validate(json.loads(call.arguments), schema | {"additionalProperties": False})
    assert all(choice.finish_reason == "tool_calls" and not choice.message.content for choice in choices)
    return [call.name for call in calls]


def test_a_required_call_fits_its_tool_and_is_jumped_through(client, engine):
    before = engine.stats()["jumped_tokens"]
    reply = chat(client, tool_choice="required", n=32, temperature=5)
    ChatCompletion.model_validate(reply.to_dict())
    names = fitting_names(reply.choices)
    assert (len(names), set(names)) == (32, {one["name"] for one in FUNCTIONS})
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 32
    assert engine.stats()["jumped_tokens"] - before > reply.usage.completion_tokens / 2


def test_the_choice_can_be_narrowed(client):
    assert set(fitting_names(chat(client, tool_choice=named("paint"), n=4).choices)) == {"paint"}
    allowed = {"mode": "required", "tools": [named("now"), named("switch")]}
    reply = chat(client, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, n=16, temperature=5)
    assert set(fitting_names(reply.choices)) == {"now", "switch"}
    with_none, without = (
        chat(client, max_tokens=4, **one) for one in ({"tool_choice": "none"}, {"tools": []})
    )
    assert with_none.choices == without.choices


def test_parallel_calls_stream_to_what_the_whole_reply_has(client):
    fields = {"tool_choice": "required", "parallel_tool_calls": True, "n": 8, "temperature": 5, "seed": 1}
    whole = chat(client, **fields).choices
    assert len(fitting_names(whole)) > 8
    with client.chat.completions.stream(model="tiny", messages=ASK, tools=TOOLS, **fields) as stream:
        streamed = stream.get_final_completion().choices
    assert fitting_names(streamed) == fitting_names(whole)
    for one, other in zip(whole, streamed, strict=True):
        assert (
            len({tuple(call.function.arguments for call in c.message.tool_calls) for c in (one, other)}) == 1
        )


def test_beside_a_response_format_the_model_may_answer_or_call(client):
    answer = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": FUNCTIONS[1]["parameters"] | {"additionalProperties": False}},
    }
    choices = chat(client, response_format=answer, n=16, temperature=5).choices
    assert fitting_names([one for one in choices if one.message.tool_calls])
    texts = {one.message.content for one in choices if one.finish_reason == "stop"}
    assert texts == {'{"value": true}', '{"value": false}'}


def test_a_call_that_is_cut_off_says_so(client):
    whole = chat(client, tool_choice=named("weather"))
    (cut,) = chat(client, tool_choice=named("weather"), max_tokens=whole.usage.completion_tokens - 4).choices
    assert cut.finish_reason == "length"


def test_the_next_turn_finds_the_call_in_the_cache(client):
    first = chat(client, tool_choice=named("now"))
    message = first.choices[0].message
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": [{"type": "text", "text": "ok"}],
    }
    second = chat(client, messages=[*ASK, message, result], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": named("other")}, "'other', which is not among the tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function"}}, "must name a function"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": TOOLS * 33}, "at most 128"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type"),
        ({"tools": [named('a"b')]}, "tools.0.function.name"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "description": "a" * 10**5}}]},
            "far too long",
        ),
        (
            {
                "tools": [{"type": "function", "function": function("a", b={"not": {}})}],
                "tool_choice": "required",
            },
            r'not supported: failed to compile [^|]*"not"[^|]*$',
        ),
        ({"regex": "a"}, "regex leaves no room"),
        ({"messages": [ASK[0] | {"tool_calls": [named("now")]}]}, "user message cannot have tool_calls"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls.0.function"),
    ],
)
def test_bad_tools_are_refused_by_name(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, extra_body=fields)


def test_a_response_is_the_chat_routes_answer(client):
    call = {"name": "paint", "arguments": '{"value": "red"}'}
    messages = [
        {"role": "system", "content": "Rule"},
        *ASK,
        {"role": "assistant", "content": "So", "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "The fox"}]},
        {"type": "reasoning", "id": "r", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
    ]
    expected = chat(client, messages=messages, max_tokens=6, temperature=0)
    response = client.responses.create(
        model="tiny", instructions="Rule", input=items, tools=FLAT_TOOLS, max_output_tokens=6, temperature=0
    )
    assert response.output_text == expected.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.total_tokens == expected.usage.total_tokens
    assert response.usage.input_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "fields",
    [
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"enum": ["a b", "c d"]}}}},
        {
            "tools": FLAT_TOOLS,
            "tool_choice": {"type": "function", "name": "weather"},
            "parallel_tool_calls": False,
        },
        {
            "tools": FLAT_TOOLS,
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": FLAT_TOOLS[1:]},
            "parallel_tool_calls": True,
        },
    ],
)
def test_a_responses_events_are_valid_and_add_up(client, fields):
    fields = fields | {"model": "tiny", "input": "The fox", "temperature": 5, "extra_body": {"seed": 1}}
    events = list(client.responses.create(**fields, stream=True))
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    with client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    for response in (events[-1].response, streamed, client.responses.create(**fields)):
        for index, item in enumerate(response.output):
            deltas = [one.delta for one in events if one.type.endswith("delta") and one.output_index == index]
            assert "".join(deltas) == (item.arguments if "tools" in fields else response.output_text) != ""


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "a"}, "nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "must be a whole message"),
        ({"input": 1}, "input must be"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file is not implemented"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"background": True}, "background is not implemented"),
        ({"truncation": "auto"}, "truncation is not implemented"),
        ({"reasoning": {"effort": "high"}}, "effort is not implemented"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode is not implemented"),
        ({"n": 2}, "n is not implemented"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"max_tokens": 1}, "max_tokens is a field of"),
    ],
)
def test_what_a_response_cannot_be_is_refused_by_name(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.responses.create(model="tiny", input="a", extra_body=fields)
