"""Thoughts and calls in each family's own form. The model is made to write what its template would."""

import json
from dataclasses import astuple, replace

import jsonschema
import openai
import pytest

import sglang_repro as sgl
from sglang_repro.protocol import Generation, Usage
from sglang_repro.runtime.serving import openai_routes
from sglang_repro.runtime.serving.message_reader import MessageReader
from tests.support.chats import ASK, Model, reply, scripting
from tests.support.checkpoints import byte_level_tokenizer, write_checkpoint
from tests.support.servers import serving

SPECIALS = [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", '"', "do")]
SPECIALS += ["<|idea|>", "<|done|>", "<key>", "[TOOL_CALLS]", "[ARGS]"]
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "maxLength": 24, "description": "A text, even of digits"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "day": {"type": "string", "pattern": "^[0-9]{2}$"},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/Flag"}, "maxItems": 2},
        "unit": {"anyOf": [{"enum": ["cm", "7"]}, {"type": "null"}]},
    },
    "required": ["code", "count"],
    "additionalProperties": False,
    "$defs": {"Flag": {"type": "boolean"}},
}
FUNCTIONS = [{"name": "add", "description": "Add", "parameters": PARAMETERS}, {"name": "add_one"}]
TOOLS = [{"type": "function", "function": one} for one in FUNCTIONS]
STRICT = [{"type": "function", "function": one | {"strict": True}} for one in FUNCTIONS]
CALLS = [
    ("add", {"code": ' é <b>\n"}) 1', "count": 3, "flags": [True], "unit": None}),
    ("add_one", {}),
    ("add", {"code": "75001", "count": 1, "unit": "7"}),
]


def made_up(call, before="", between="", after=""):
    """A template in the manner of some family's."""
    return (
        "{% for t in tools or [] %}{{ t|tojson }}{% endfor %}{% for m in messages %}<s>{{ m.role }}\n"
        "{% if m.thinking %}<|idea|>{{ m.thinking }}<|done|>{% endif %}{{ m.content }}{% if m.tool_calls %}"
        f"{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}"
        "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


def pairs(text, other, separator=""):
    each = "{% if v is string %}" + text + "{% else %}" + other + "{% endif %}"
    gap = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in f.arguments.items() %}" + each + gap + "{% endfor %}"


TAGGED = pairs("<key>{{ k }}</key><is>{{ v }}</is>", "<key>{{ k }}</key><is>{{ v }}</is>")
MARKED = pairs('<p id="{{ k }}" raw="yes">{{ v }}</p>', '<p id="{{ k }}" raw="no">{{ v|tojson }}</p>')
MADE_UP = {
    "name then tags": made_up("<use>{{ f.name }}" + TAGGED + "</use>"),
    "marked strings": made_up('<call id="{{ f.name }}">' + MARKED + "</call>", "<calls>", "", "</calls>"),
    "CDATA": made_up(
        '<f name="{{ f.name }}">'
        + pairs("<p={{ k }}><![CDATA[{{ v }}]]></p>", "<p={{ k }}>{{ v }}</p>")
        + "</f>"
    ),
    "python": made_up(
        "{{ f.name }}(" + pairs("{{ k }}='{{ v }}'", "{{ k }}={{ v }}", ", ") + ")", "<|do|>[", ", ", "]"
    ),
    "own quotes": made_up(
        "<|do|>call:{{ f.name }}{{ '{' }}"
        + pairs('{{ k }}:<|"|>{{ v }}<|"|>', "{{ k }}:{{ v|tojson }}", ",")
        + "}"
    ),
    "name then JSON": made_up("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}"),
    "name in the id": made_up("<|do|>{{ c.id }}[ARGS]{{ f.arguments|tojson }}<|end|>"),
}
QUICK = ["name then tags", "python", "gpt-oss"]
ALL = [*MADE_UP, "deepseek-r1-distill", "gpt-oss", "llama-3.1", "mistral-nemo", "qwen3"]
ALL += ["qwen3-coder", "qwen3.5"]
# Large vocabularies have such tokens, which cross an edge of a call.
ACROSS_AN_EDGE = ["}}\n", "}},", "},", "),", ")]", "(code", "code"]


def with_specials():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "parameter", "function"])
    tokenizer.add_tokens(ACROSS_AN_EDGE)
    return tokenizer


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("forms"), make_tokenizer=with_specials)
    with sgl.Engine(folder, kv_tokens=16384) as engine, serving(engine) as url:
        yield Model(engine, folder, url)


@pytest.fixture
def model(request, served, monkeypatch):
    name = request.param
    source = (
        MADE_UP.get(name) or (request.getfixturevalue("data_dir") / f"templates/{name}.jinja").read_text()
    )
    return using(served, monkeypatch, source=source)


def using(served, monkeypatch, **fields):
    monkeypatch.setattr(served.engine, "chat_template", replace(served.engine.chat_template, **fields))

    def reader(form):
        served.form = form
        return MessageReader(form)

    monkeypatch.setattr(openai_routes, "MessageReader", reader)
    return scripting(served, monkeypatch)


def on(*names):
    cases = [pytest.param(one, marks=[pytest.mark.slow] * (one not in QUICK)) for one in names or ALL]
    return pytest.mark.parametrize("model", cases, indirect=True)


def asking(calls):
    functions = [{"name": name, "arguments": json.dumps(given, ensure_ascii=False)} for name, given in calls]
    listed = [{"id": f"call0000{n}", "type": "function", "function": one} for n, one in enumerate(functions)]
    return reply("") | {"tool_calls": listed}


def written(model, calls):
    """As many of them as one turn holds, and their text in the template."""
    template = model.engine.chat_template
    calls = calls if template.tool_layout.syntax.between else calls[:1]
    turn = template.render([*ASK, asking(calls)], False, tools=TOOLS).rpartition(ASK[0]["content"])[2]
    own = template.turn_layout.written(turn.replace("add", "probe_call", 1)).replace("probe_call", "add", 1)
    return calls, own


def calls_of(choice):
    assert choice.finish_reason == "tool_calls"
    return [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls]


def in_pieces(form, text, reason="stop"):
    reader = MessageReader(form)
    news = [reader.read(Generation(text[:end], None, Usage())) for end in range(len(text) + 1)]
    news.append(reader.read(Generation(text, reason, Usage(), matched_stop=2 if reason == "stop" else None)))
    calls = []
    for part in (part for one in news for part in one.calls):
        calls += [[part.name, ""]] * (part.name is not None)
        calls[part.index][1] += part.arguments
    calls = [(name, json.loads(arguments)) for name, arguments in calls] if reader.calls else []
    return "".join(one.reasoning for one in news), "".join(one.content for one in news), calls


@on()
def test_calls_are_read_whole_and_in_pieces_and_can_be_sent_back(model):
    calls, text = written(model, CALLS)
    model.will_write(text)
    (choice,) = model.chat(tools=TOOLS, max_tokens=900, reasoning_effort="none").choices
    assert (calls_of(choice), choice.message.content) == (calls, None)
    assert in_pieces(model.form, f"So.{text}") == ("", "So.", calls)
    for end in range(len(text) // 2, len(text)):
        assert not MessageReader(model.form).read(Generation(text[:end], "length", Usage())).content
    results = [{"role": "tool", "tool_call_id": one.id, "content": "R"} for one in choice.message.tool_calls]
    botched = asking(calls[:1])
    botched["tool_calls"][0]["function"]["arguments"] = '{"code": '
    history = [*ASK, choice.message, *results, botched, results[0] | {"tool_call_id": "call00000"}]
    model.chat(history, tools=TOOLS, max_tokens=1)
    assert model.judge.decode(model.prompts[-1]).count(") 1") == 1


@on()
def test_a_required_call_is_in_the_models_form_and_fits_its_tool(model):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 900}
    named = {"tool_choice": {"type": "function", "function": {"name": "add"}}}
    for choice in model.chat(**fields | named, n=4, temperature=3).choices:
        ((_, arguments),) = calls_of(choice)
        jsonschema.validate(arguments, PARAMETERS)
        assert not choice.message.content
    (choice,) = model.chat(**fields | {"tools": TOOLS[1:]}, logprobs=True).choices
    text = "".join(one.token for one in choice.logprobs.content)
    assert calls_of(choice) == [("add_one", {})]
    assert written(model, CALLS[1:2])[1].split("add_one")[0] == text.split("add_one")[0]


@on(*MADE_UP, "gpt-oss", "qwen3-coder", "qwen3")
def test_strict_calls_are_let_through_if_they_fit_and_else_made_to(model):
    fields = {"tools": STRICT, "max_tokens": 900, "reasoning_effort": "none"}
    calls, text = written(model, [("add", {"code": "a b", "count": 2}), ("add_one", {})])
    model.will_write(text)
    assert calls_of(model.chat(**fields).choices[0]) == calls
    model.will_write(written(model, [("add", {"other": 77})])[1], ends=False)
    ((_, arguments),) = calls_of(model.chat(**fields, logit_bias={2: 100}).choices[0])
    jsonschema.validate(arguments, PARAMETERS)


OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}'


@pytest.mark.parametrize(
    "source",
    [
        made_up(f"<tool_call>\n{OBJECT}\n</tool_call>"),
        made_up(OBJECT, "<|do|>[", ", ", "]"),
        made_up(OBJECT[:-1] + ', "id": "{{ c.id }}"}', "<|do|>[", ", ", "]"),
        MADE_UP["python"],
    ],
    ids=["tagged", "listed", "numbered", "python"],
)
def test_a_token_may_cross_an_edge_of_a_strict_call(served, monkeypatch, source):
    model, fitting = using(served, monkeypatch, source=source), ("add", {"code": "a", "count": 2})
    calls, text = written(model, [fitting, fitting])
    model.will_write(text)
    (choice,) = model.chat(tools=STRICT, logprobs=True).choices
    assert calls_of(choice) == calls
    tokens = [one.token for one in choice.logprobs.content]
    assert set(tokens) & set(ACROSS_AN_EDGE)
    model.will_write(text)
    assert tokens == [one.token for one in model.chat(tools=TOOLS, logprobs=True).choices[0].logprobs.content]
    model.will_write(written(model, [fitting, ("add", {"other": 77})])[1], ends=False)
    first, (_, arguments) = calls_of(model.chat(tools=STRICT, max_tokens=900, logit_bias={2: 100}).choices[0])
    assert first == fitting
    jsonschema.validate(arguments, PARAMETERS)


@on("name then tags", "gpt-oss")
def test_beside_a_response_format_the_model_may_answer_or_call(model):
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    choices = model.chat(tools=TOOLS[1:], response_format=answer, n=12, temperature=50).choices
    assert {(one.finish_reason, one.message.content) for one in choices} == {
        ("stop", '"yes"'),
        ("tool_calls", None),
    }


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TO_ADD = "<|channel|>commentary to=functions.add_one <|constrain|>json<|message|>{}<|call|>"


@on("gpt-oss")
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>A fox.", "A fox.", []),
        (ANALYSIS + TO_ADD, "", [("add_one", {})]),
        (
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{TO_ADD}",
            "Wait.",
            CALLS[1:2],
        ),
    ],
)
def test_harmony_as_its_models_write_it(model, text, content, calls):
    model.will_write(text)
    tools = [{"type": "function", **one} for one in FUNCTIONS]
    with model.client.responses.stream(model="any", input=ASK, tools=tools) as stream:
        response = stream.get_final_response()
    thought, *others = response.output
    assert (thought.content[0].text, response.output_text) == ("Hm.", content)
    assert [(one.name, json.loads(one.arguments)) for one in others if hasattr(one, "name")] == calls
    assert in_pieces(model.form, text) == ("Hm.", content, calls)


@on("gpt-oss", "python")
def test_a_thought_in_the_templates_own_tags_is_parted_and_goes_back_where_it_belongs(model):
    start, end, _ = astuple(model.engine.chat_template.turn_layout.tags)
    model.will_write(f"{start}Hm.{end}the fox")
    message = model.chat().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "the fox")
    turn = asking(CALLS[1:2]) | {"reasoning_content": "Hm.", "content": "So."}
    model.chat([*ASK, turn, {"role": "tool", "content": "R"}], tools=TOOLS, max_tokens=1)
    assert f"{start}Hm.{end}" in model.judge.decode(model.prompts[-1])


@pytest.mark.parametrize("opening", ["", "<think>\n"], ids=["by the model", "by the prompt"])
def test_think_tags_are_parted_with_no_parser_named(served, monkeypatch, opening):
    source = MADE_UP["name then tags"].replace("<|idea|>", "<think>").replace("<|done|>", "</think>")
    model = using(served, monkeypatch, source=source.replace("assistant\n", f"assistant\n{opening}"))
    thought = "<think>\nHm.\n</think>\n".removeprefix(opening)
    model.will_write(f"{thought}So.<use>add_one</use>")
    (choice,) = model.chat(tools=TOOLS).choices
    whole = (choice.message.reasoning_content, choice.message.content, calls_of(choice))
    assert whole == in_pieces(model.form, f"{thought}So.<use>add_one</use>") == ("Hm.", "So.", CALLS[1:2])
    model.will_write(f"{thought}So.")
    assert model.chat(separate_reasoning=False).choices[0].message.content == f"{thought}So."


def test_a_call_that_starts_with_its_arguments_may_be_of_a_tool_that_is_not_strict(served, monkeypatch):
    call = '<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}</tool_call>'
    model, tools = using(served, monkeypatch, source=made_up(call)), [STRICT[0], TOOLS[1]]
    fitting = {"code": "a", "count": 2, "flags": [True]}
    for given, name, read_as in ((fitting, "add", "add"), ({"other": 7}, "add", "add_one")):
        model.will_write("<tool_call>" + json.dumps({"arguments": given, "name": name}), ends=False)
        assert calls_of(model.chat(tools=tools, logit_bias={2: 100}).choices[0]) == [(read_as, given)]


@on("name then tags")
@pytest.mark.parametrize("parameters", [{"allOf": [{"required": ["a"]}]}, {"properties": {"<": {}}}])
def test_what_tags_cannot_be_held_to_is_refused(model, parameters):
    tools = [{"type": "function", "function": {"name": "odd", "parameters": parameters}}]
    with pytest.raises(openai.BadRequestError, match=r"parameter.* of odd"):
        model.chat(tools=tools, tool_choice="required")


RESPONSE_TEMPLATE = {
    "start_anchor": "<s>assistant\n",
    "fields": {
        "thinking": {"open": "<|idea|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|do\|>(?P<name>\w+)\n",
            "close": ["<|end|>", "</s>"],
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>"},
    },
}


def test_a_tokenizers_response_template_reads_a_form_that_we_cannot(served, monkeypatch):
    lines = "{% for k, v in f.arguments.items() %}{{ k }}: {{ v }}\n{% endfor %}"
    source = made_up("<|do|>{{ f.name }}\n" + lines + "<|end|>")
    model = using(served, monkeypatch, source=source, response_template=RESPONSE_TEMPLATE)
    text = "<|idea|> Hm. <|done|>So. <|do|>add\ncode: 7\ncount: 7<|end|><|do|>add\ncount: 1"
    calls = [("add", {"code": "7", "count": 7}), ("add", {"count": 1})]
    model.will_write(text)
    (choice,) = model.chat(tools=TOOLS).choices
    whole = (choice.message.reasoning_content, choice.message.content, calls_of(choice))
    assert whole == in_pieces(model.form, text) == ("Hm.", "So.", calls)
    assert in_pieces(model.form, text, "length") == ("Hm.", "So.", [])
    model.chat([*ASK, choice.message, {"role": "tool", "content": "R"}], tools=TOOLS, max_tokens=1)
    assert "<|do|>add\ncode: 7\n" in model.judge.decode(model.prompts[-1])
    assert calls_of(model.chat(tools=TOOLS[1:], tool_choice="required").choices[0]) == [("add_one", {})]
    with pytest.raises(openai.BadRequestError, match="strict is not implemented"):
        model.chat(tools=STRICT)
