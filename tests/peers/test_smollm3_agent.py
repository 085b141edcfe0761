"""A model that was trained to think and to call tools does both through the server."""

import json

import openai
import pytest

import sglang_repro as sgl
from tests.support.servers import serving

pytestmark = pytest.mark.peers

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]


@pytest.fixture(scope="module")
def chat():
    settings = {"dtype": "bfloat16", "kv_tokens": 2048, "reasoning_parser": "qwen3"}
    with sgl.Engine("HuggingFaceTB/SmolLM3-3B", **settings) as engine, serving(engine) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=3600)

        def chat(messages, **fields):
            return client.chat.completions.create(model="any", messages=messages, temperature=0, **fields)

        yield chat


def test_it_calls_a_tool_and_uses_the_result(chat):
    fields = {"tools": TOOLS, "reasoning_effort": "none", "max_tokens": 32}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    (choice,) = chat(messages, **fields).choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, made.function.name) == ("tool_calls", "get_weather")
    assert json.loads(made.function.arguments) == {"city": "Oslo"}
    messages += [choice.message, {"role": "tool", "tool_call_id": made.id, "content": "Snow"}]
    assert "snow" in chat(messages, **fields | {"max_tokens": 14}).choices[0].message.content.lower()


def test_it_thinks_and_then_answers(chat):
    messages = [{"role": "system", "content": "/think Be brief."}, {"role": "user", "content": "2 + 3?"}]
    opened = chat(messages, max_tokens=8).choices[0].message
    assert (bool(opened.reasoning_content), opened.content) == (True, "")
    # A whole thought would take many minutes on a CPU, so the model gets one that is nearly over.
    thought = "Okay, 2 plus 3. Counting up: 3, 4, 5. I checked it again, and there is no trick. I'm confident"
    begun = {"role": "assistant", "content": f"<think>\n{thought} that I can now give the answer, which is"}
    ended = chat([*messages, begun], max_tokens=48, extra_body={"continue_final_message": True})
    message = ended.choices[0].message
    assert "5" in message.reasoning_content, message
    assert ("5" in message.content, "think>" in message.content) == (True, False), message
