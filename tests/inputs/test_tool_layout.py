"""Tools in a prompt, under templates that know all, some or nothing of them."""

import pytest

from sglang_repro.inputs.chat_template import ChatTemplate

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Süm", "parameters": {}}}]
CALL = {"id": "call_0123456789", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}
TALK = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "R", "tool_call_id": CALL["id"]},
    {"role": "user", "content": "Q2"},
]
LIST = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
AS_TEXT = (
    '|user:Q|assistant:<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    "|user:<tool_response>\nR\n</tool_response>\nQ2"
)


def template(call="", before=""):
    calls = f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{{{{ m.tool_call_id }}}}"
    return ChatTemplate(
        before + "{% for m in messages %}|{{ m.role }}:{{ m.content }}" + calls + "{% endfor %}", {}
    )


@pytest.mark.parametrize(
    ("opening", "key", "call_id"),
    [
        ("<tool_call>\n", "arguments", CALL["id"]),
        ("", "parameters", CALL["id"]),
        ("[TOOL_CALLS] [", "arguments", "123456789"),
    ],
)
def test_a_template_that_writes_calls_as_json_lays_out_everything(opening, key, call_id):
    own = template(
        opening + f'{{"name": "{{{{ c.function.name }}}}", "{key}": {{{{ c.function.arguments|tojson }}}} }}',
        LIST,
    )
    call = f'{opening}{{"name": "add", "{key}": {{"a": 1}} }}'
    assert own.render(TALK, False, tools=TOOLS) == f"(add)|user:Q|assistant:{call}|tool:R{call_id}|user:Q2"
    assert own.tool_layout.syntax.as_object == (opening, key)


def test_a_template_that_only_lists_tools_gets_calls_as_text():
    assert (
        template(before=LIST + "<tool_call>").render(TALK, False, tools=TOOLS) == "(add)<tool_call>" + AS_TEXT
    )


@pytest.mark.parametrize("own", [template(before="No tools."), template("<f={{ c.function.name }}>", LIST)])
def test_any_other_gets_the_default_layout(own):
    text = own.render([{"role": "system", "content": "Rule"}, *TALK], False, tools=TOOLS)
    offer = text.removeprefix("No tools.").removesuffix(AS_TEXT)
    assert offer.startswith("|system:Rule\n\nYou have these tools")
    assert '\n{"name": "add", "description": "Süm", "parameters": {}}\n' in offer
    assert offer.count("|") == 1
    assert text.startswith(own.render([{"role": "system", "content": "Rule"}, TALK[0]], False, tools=TOOLS))


def test_without_a_system_role_the_tools_go_in_the_first_turn():
    strict = template(before="{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}")
    assert strict.render(TALK, False, tools=TOOLS).startswith("|user:You have these tools")
    assert template().render(TALK, False, tools=TOOLS).startswith("|system:You have these tools")


def test_arguments_that_are_not_json_stay_text():
    botched = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": '}}]}
    assert r'"arguments": "{\"a\": "' in template().render([botched], False)
