"""Published checkpoints of families that Transformers' classes run."""

import json

import openai
import pytest
from transformers import AutoModelForCausalLM

import sglang_repro as sgl
from sglang_repro.runtime.models.on_transformers.precision import InFloat32
from tests.support.checkpoints import Judge
from tests.support.engines import greedy
from tests.support.servers import serving

pytestmark = pytest.mark.slow
SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"
STEM = "The three largest rivers of Europe, in order of their length, are"
WEATHER = {
    "name": "get_weather",
    "description": "Today's weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.mark.parametrize(
    "model", ["EleutherAI/pythia-160m", "allenai/OLMo-2-0425-1B-Instruct", GRANITE, SMOLLM3]
)
def test_it_equals_transformers(model):
    with sgl.Engine(model, dtype="float32", kv_tokens=200, step_tokens=10) as engine:
        assert engine.info().details["model_impl"] == "transformers"
        prompts = [engine.tokenizer.encode(STEM + end) for end in (" the", " not")]
        results = engine.generate(input_ids=prompts, sampling_params=greedy(5), return_logprob=True)
    assert results[1]["meta_info"]["cached_tokens"] == len(prompts[1]) - 1
    judge = Judge(AutoModelForCausalLM.from_pretrained(model, use_kernels=False).eval(), None)
    with InFloat32():  # SmolLM3 would take 12 GB if it were widened all at once.
        judge.assert_greedy(prompts[1], results[1])


def test_smollm3_thinks_and_calls_a_tool_through_the_server():
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    asked = {"model": SMOLLM3, "messages": question, "temperature": 0}
    with sgl.Engine(SMOLLM3, kv_tokens=1000, reasoning_parser="qwen3") as engine, serving(engine) as url:
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
        thought = chat.create(**asked, max_tokens=12).choices[0].message
        tools = [{"type": "function", "function": WEATHER}]
        called = chat.create(**asked, max_tokens=60, tools=tools, reasoning_effort="none").choices[0]
    assert thought.reasoning_content.strip()
    assert not thought.content
    assert called.finish_reason == "tool_calls"
    (call,) = called.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})


def test_strict_changes_no_call_of_granite_that_fits():
    question = [{"role": "user", "content": "What is the weather in Oslo and in Lima?"}]
    with sgl.Engine(GRANITE, kv_tokens=1000) as engine, serving(engine) as url:
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
        for is_strict in (False, True):
            tools = [{"type": "function", "function": WEATHER | {"strict": is_strict}}]
            reply = chat.create(model=GRANITE, messages=question, tools=tools, temperature=0, max_tokens=90)
            arguments = [json.loads(one.function.arguments) for one in reply.choices[0].message.tool_calls]
            assert arguments == [{"city": "Oslo"}, {"city": "Lima"}]
