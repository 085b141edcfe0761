"""Real chat templates on a tiny model, in the language and on the server. Transformers is the judge."""

import json
import re
import shutil

import jsonschema
import pytest

import sglang_repro as sgl
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from tests.support.chats import ASK, Model, reply, scripting
from tests.support.checkpoints import sentencepiece_tokenizer, write_checkpoint
from tests.support.servers import serving

NAMES = ["deepseek-r1-distill", "gemma-3", "gpt-oss", "hermes-3-tool_use", "llama-3.1", "mistral-7b-v0.2"]
NAMES += ["mistral-nemo", "qwen3-coder", "qwen3", "qwen3.5", "smollm3"]
NEXT = {"role": "user", "content": "And the dog?"}
PARAMETERS = {"type": "object", "properties": {"n": {"enum": [1, 2], "type": "integer", "description": "N"}}}
PARAMETERS |= {"required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add", "parameters": PARAMETERS}}]


def with_tags():
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", '"}', '":{"'])
    return tokenizer


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("chat"), make_tokenizer=with_tags)


@pytest.fixture(scope="module")
def served(request, weights, data_dir, tmp_path_factory):
    folder = shutil.copytree(weights, tmp_path_factory.mktemp("template") / "model")
    name, is_for_tools = request.param, request.param.endswith("tool_use")
    (folder / "additional_chat_templates").mkdir()
    target = "additional_chat_templates/tool_use.jinja" if is_for_tools else "chat_template.jinja"
    shutil.copyfile(data_dir / "templates" / f"{name}.jinja", folder / target)
    parser = "deepseek-r1" if name.startswith("deepseek") else "qwen3"
    with sgl.Engine(folder, reasoning_parser=parser, kv_tokens=8192) as engine, serving(engine) as url:
        yield Model(engine, folder, url)


@pytest.fixture
def model(served, monkeypatch):
    return scripting(served, monkeypatch)


def on(*names):
    return pytest.mark.parametrize("served", names or NAMES, indirect=True)


def test_every_template_is_listed(data_dir):
    assert {file.stem for file in (data_dir / "templates").glob("*.jinja")} >= set(NAMES)


@on()
def test_opened_and_begun(model):
    model.run(sgl.assistant(sgl.gen(max_tokens=1)))
    model.chat(max_tokens=1)
    with sgl.RuntimeEndpoint(model.url) as endpoint:
        model.run(sgl.assistant(sgl.gen(max_tokens=1)), backend=endpoint)
    assert model.prompts[-3:] == [model.opened(ASK)] * 3
    model.run(sgl.assistant("It is" + sgl.gen(max_tokens=1)))
    model.chat([*ASK, reply("It is")], continue_final_message=True, max_tokens=1)
    assert model.prompts[-2:] == [model.begun("It is")] * 2


@on()
def test_chosen(model):
    choices = ["the fox", "the dog", "10"]
    state = model.run(sgl.assistant(sgl.select("which", choices) + "," + sgl.gen(max_tokens=1)))
    scored = [[token for _, token, _ in one] for one in state.get_meta_info("which")["input_token_logprobs"]]
    wholes = [model.begun(choice) for choice in choices]
    assert state.get_meta_info("which")["prompt_tokens"] == sum(map(len, wholes))
    for choice, ids, whole in zip(choices, scored, wholes, strict=True):
        assert ids == whole[-len(ids) :]
        assert model.judge.decode(ids).strip() == choice
    assert model.prompts[-1] == model.begun(state["which"] + ",")


@on()
def test_a_pattern_is_matched_where_an_answer_stands(model):
    state = model.run(sgl.assistant(sgl.gen("which", regex="(?i)^the|dog$")))
    answer = model.chat(regex="(?i)^the|dog$", separate_reasoning=False).choices[0].message.content
    assert {state["which"].lower(), answer.lower()} <= {"the", "dog"}
    before = model.text([*ASK, reply("dog")], continue_final_message=True).removesuffix("dog")
    opened = model.text(ASK, add_generation_prompt=True)
    expected = opened if before == opened + " " else before  # That space is the word's.
    assert model.prompts[-2:] == [model.judge.encode(expected, add_special_tokens=False)] * 2


@on()
def test_generated_and_sent_back(model):
    opened, whole = model.text(ASK, add_generation_prompt=True), model.text([*ASK, reply("the fox")])
    written = " the fox" if whole.startswith(opened + " the") else "the fox"
    expected = model.opened([*ASK, reply("the fox"), NEXT])
    model.will_write(written)
    turns = sgl.assistant(sgl.gen()), sgl.user(NEXT["content"]), sgl.assistant(sgl.gen("last", 1))
    state = model.run(*turns)
    assert (model.prompts[-1], state.messages()[1]) == (expected, reply("the fox"))
    model.will_write(written)
    first = model.chat(separate_reasoning=False)
    second = model.chat([*ASK, first.choices[0].message, NEXT], max_tokens=1)
    assert model.prompts[-1] == expected
    if model.text([*ASK, reply("the fox"), NEXT]).startswith(opened + written):
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@on()
def test_thinking_can_be_turned_off(model):
    model.run(sgl.assistant(sgl.gen(max_tokens=1)), chat_template_kwargs={"enable_thinking": False})
    assert model.prompts[-1] == model.opened(ASK, enable_thinking=False)
    model.will_write("the fox")
    message = model.chat(reasoning_effort="none").choices[0].message
    assert (message.content, message.model_extra) == ("the fox", {})
    model.client.responses.create(model="any", input=ASK, reasoning={"effort": "none"}, max_output_tokens=1)
    assert model.prompts[-1] == model.prompts[-2]
    if "enable_thinking" in model.engine.chat_template.source:
        assert model.prompts[-1] == model.opened(ASK, enable_thinking=False)


@on("qwen3", "qwen3.5", "deepseek-r1-distill", "smollm3")
def test_whether_a_reply_is_thinking_comes_from_its_whole_turn(model):
    def parts(messages, **fields):
        model.will_write(" so</think>the fox")
        message = model.chat(messages, continue_final_message=True, **fields).choices[0].message
        return message.model_extra.get("reasoning_content"), message.content

    assert parts([*ASK, reply("<think>\nLet me see")]) == (" so", "the fox")
    assert parts([*ASK, reply("<think>\nLet me see")], regex="the fox") == (" so", "the fox")
    mention = [{"role": "user", "content": "What is <think>?"}, reply("The tag <think> is")]
    assert parts(mention) == (None, " so</think>the fox")


@on("qwen3.5")
def test_a_thought_goes_on_over_two_calls_and_a_parted_answer_is_followed_as_an_answer(model):
    model.will_write("so", ends=False)
    model.run(sgl.assistant(sgl.gen(max_tokens=len(model.script)) + sgl.gen(max_tokens=1)))
    assert model.judge.decode(model.prompts[-1]).endswith("<think>\nso")
    model.will_write("so</think>the fox")
    model.run(sgl.assistant(sgl.separate_reasoning(sgl.gen("a")) + "," + sgl.gen(max_tokens=1)))
    assert model.prompts[-1] == model.begun("the fox,")


@on()
def test_history_as_clients_send_it_is_served_whole(model):
    history = [{"role": "developer", "content": "second rule"}, *ASK]
    model.client.responses.create(model="any", instructions="first rule", input=history, max_output_tokens=1)
    assert re.search("first rule.*second rule", model.judge.decode(model.prompts[-1]), re.DOTALL)
    refused = {"role": "assistant", "content": None, "refusal": "No", "reasoning": "so"}
    model.chat([*ASK, refused, NEXT], max_tokens=1)
    assert model.prompts[-1] == model.opened([*ASK, reply("No") | {"reasoning_content": "so"}, NEXT])


def test_a_vision_model_that_serves_text_only_takes_no_text_for_a_mark(weights, data_dir, tmp_path):
    folder = shutil.copytree(weights, tmp_path / "model")
    shutil.copyfile(data_dir / "templates" / "qwen3.5.jinja", folder / "chat_template.jinja")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "vision_config": {"depth": 1}}))
    template = Tokenizer(Checkpoint(folder), text_only=True).chat_template
    html = "Is it <image> or <video>?"
    turns = [{"role": role, "content": html} for role in ("system", "user")]
    assert template.takes_parts
    assert template.render(turns, True).count(html) == 2


CALL = '{"name": "add", "arguments": {"n": 1}}'
TWO_CALLS = {
    "hermes-3-tool_use": f"So.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
    "llama-3.1": f"So. {CALL}; {CALL}".replace("arguments", "parameters"),
    "mistral-nemo": f"So.[TOOL_CALLS][{CALL}, {CALL}]",
}


@pytest.mark.parametrize(("served", "written"), TWO_CALLS.items(), indirect=["served"], ids=TWO_CALLS)
def test_calls_are_read_in_the_models_form_and_can_be_sent_back(model, written):
    model.will_write(written)
    (choice,) = model.chat(tools=TOOLS).choices
    assert model.prompts[-1] == model.opened(ASK, tools=TOOLS)
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "So.")
    assert [call.function.arguments for call in calls] == ['{"n": 1}'] * (1 if ";" in written else 2)
    both = [
        calls[0].to_dict() | {"id": f"call0000{n}", "function": {"name": "add", "arguments": f'{{"n": {n}}}'}}
        for n in (1, 2)
    ]
    results = [{"role": "tool", "tool_call_id": f"call0000{n}", "content": f"result {n}"} for n in (1, 2)]
    model.chat([*ASK, reply(None) | {"tool_calls": both}, *results], tools=TOOLS, max_tokens=1)
    text = model.judge.decode(model.prompts[-1])
    assert all(part in text for part in ('{"n": 1}', '{"n": 2}', "result 1", "result 2"))


@on("qwen3", "llama-3.1", "mistral-nemo", "gemma-3")
def test_results_in_any_order_meet_their_calls_under_the_system_message(model):
    calls = [{"id": f"call_{n}", "function": {"name": "add", "arguments": {"n": n}}} for n in (1, 2)]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"result {n}"} for n in (1, 2)]
    history = [{"role": "system", "content": "Be brief."}, *ASK, reply(None) | {"tool_calls": calls}]
    for messages in (history[:2], history + results, history + results[::-1]):
        model.chat(messages, tools=TOOLS, max_tokens=1)
    first, in_order, reordered = map(model.judge.decode, model.prompts[-3:])
    assert reordered == in_order
    assert "Be brief." in first
    assert in_order.startswith(first)


@on("qwen3.5")
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_call_in_xml_follows_a_thought(model, mode):
    call = "<tool_call>\n<function=add>\n<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>"
    model.will_write(f"so</think>{call}")
    message = model.chat(tools=TOOLS, tool_choice=mode).choices[0].message
    assert model.prompts[-1] == model.opened(ASK, tools=TOOLS)
    assert (message.reasoning_content, message.content) == ("so", None)
    model.chat([*ASK, message, {"role": "tool", "content": "R"}], tools=TOOLS, max_tokens=1)
    chosen = json.loads(message.tool_calls[0].function.arguments)["n"]  # Jumps put a script out of step.
    assert chosen in ((1, 2) if mode == "required" else (2,))
    assert f"<think>\nso\n</think>\n\n{call.replace('2', str(chosen))}" in model.judge.decode(
        model.prompts[-1]
    )


@on("qwen3")
def test_a_stop_inside_a_call_does_not_pass_for_a_call(model):
    model.will_write(f"<tool_call>\n{CALL}")
    assert model.chat(tools=TOOLS, stop="1").choices[0].finish_reason == "stop"
    model.will_write(f"<think>so<tool_call>\n{CALL}")
    assert model.chat(tools=TOOLS).choices[0].finish_reason == "tool_calls"


@on("qwen3", "llama-3.1", "gemma-3")
@pytest.mark.parametrize(
    "start",
    ['{"name": "add", "arguments": {"m": 7}}', '{"name":"add"}', '{"arguments":{"m": 7}, "name": "add"}'],
)
def test_a_strict_tools_arguments_keep_to_its_schema(model, start):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    layout = model.engine.chat_template.for_tools.tool_layout
    prose = "So." if layout.lists_tools else None  # Else the call starts the reply, without its tag.
    model.will_write(prose + layout.syntax.as_object[0] + start if prose else start, ends=False)
    (choice,) = model.chat(tools=strict, logit_bias={2: 100}, logprobs=True).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", prose)
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), PARAMETERS)
