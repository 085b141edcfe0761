"""Calls are read alike however an output is cut into updates."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_repro.inputs.call_syntax import Pairs
from sglang_repro.protocol import Generation, ReasoningParser, Usage
from sglang_repro.runtime.serving.call_arguments import LiteralArguments, TaggedArguments
from sglang_repro.runtime.serving.call_reader import CallForm
from sglang_repro.runtime.serving.message_reader import MessageForm, MessageReader

ARGUMENTS = r'{"a": {"b": "}\"\\"}, "c": 0.99999999999999999}'
CALL = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
ADD = ("add", ARGUMENTS)


def reader_for(tag="<tool_call>", **form):
    return MessageReader(MessageForm(CallForm({"add": {}, "now": {}}, tag, **form), tags=ReasoningParser()))


def read(text, cuts=(), **form):
    reader, content, calls = reader_for(**form), "", []
    for end, reason in [*((cut, None) for cut in cuts), (len(text), "stop")]:
        news = reader.read(Generation(text[:end], reason, Usage()))
        content += news.content
        for part in news.calls:
            calls += [(part.name, "")] * (part.name is not None)
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return content, calls


def assert_reads(text, content, calls, **form):
    assert read(text, **form) == read(text, range(len(text) + 1), **form) == (content, calls)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (TAGGED, "", [ADD]),
        (f"Let me see.\n{TAGGED}\nAnd:\n{TAGGED}\nIt is 4.", "Let me see.", [ADD, ADD]),
        (f"{TAGGED}\nI could also write {CALL}", "", [ADD]),
        (f'<tool_call>[{CALL}, {{"name": "now"}}, {CALL}]</tool_call>', "", [ADD, ("now", "{}"), ADD]),
        ('<tool_call>{"arguments": {"a": "é}"}, "name": "add"}</tool_call>', "", [("add", '{"a": "é}"}')]),
        (r'<tool_call>{"name": "add", "arguments": "{\"a\": 1}"}', "", [("add", '{"a": 1}')]),
        (f"<think>Maybe {TAGGED}</think>No.", f"<think>Maybe {TAGGED}</think>No.", []),
        (f"<think>Maybe {TAGGED}</think>{TAGGED}", f"<think>Maybe {TAGGED}</think>", [ADD]),
        (f"<think>I will.\n{TAGGED}", "<think>I will.", [ADD]),
        *[
            (text, text, [])
            for text in (
                CALL,
                f"You could write {CALL} <tool",
                TAGGED.replace("add", "other"),
                '<tool_call>{"name": "add", "age": 3}',
                '<tool_call>\n{"name": "ad',
                "[1] a < b \n",
            )
        ],
    ],
)
def test_calls_after_a_tag(text, content, calls):
    assert_reads(text, content, calls)


def test_other_models_forms():
    listed = f'[{CALL[:-1]}, "id": "123456789"}}, {CALL}]'
    assert_reads(f"So. [TOOL_CALLS] {listed} or {CALL}", "So.", [ADD, ADD], tag="[TOOL_CALLS]")
    assert_reads(TAGGED, TAGGED, [], tag="[TOOL_CALLS]")
    alone = f'{{"type": "function", "name":"add","parameters":{ARGUMENTS}}}'
    assert_reads(f"I will add. {alone}; {CALL}", "I will add.", [ADD, ADD], tag="")
    assert_reads('Use {x} or {"name": "Bo"}', 'Use {x} or {"name": "Bo"}', [], tag="")


def test_in_the_default_layout_a_call_that_starts_the_reply_needs_no_tag():
    assert_reads(f"{CALL}\nOr {CALL}\n{TAGGED}", "", [ADD, ADD], starts_untagged=True)
    assert_reads(f"Try {CALL}", f"Try {CALL}", [], starts_untagged=True)


def test_under_a_schema_only_the_whole_reply_can_be_a_call():
    assert_reads(f" [{CALL}, {CALL}]", "", [ADD, ADD], is_json=True)
    assert_reads(f'{{"tip": {CALL}}}', f'{{"tip": {CALL}}}', [], is_json=True, tag="")


@pytest.mark.parametrize("arguments", ['{"a": "cut', "{'a': 1}}", '{"a": NaN}}'])
def test_a_call_whose_arguments_are_not_json_does_not_count(arguments):
    reader = reader_for()
    reader.read(Generation(f'{TAGGED}<tool_call>{{"name": "add", "arguments": {arguments}', "stop", Usage()))
    assert (reader.calls, reader.has_broken_call) == (0, True)


@pytest.mark.parametrize(
    ("reason", "is_thinking", "calls"), [("stop", True, 1), ("stop", False, 0), ("length", True, 0)]
)
def test_a_call_in_parted_thinking_counts_if_the_turn_ends_inside_it(reason, is_thinking, calls):
    reader, thought = reader_for(), f"Hm.\n{TAGGED}"
    first = reader.read(Generation("", None, Usage(), reasoning=thought, is_thinking=True))
    last = reader.read(Generation("", reason, Usage(), reasoning=thought, is_thinking=is_thinking))
    assert (first.reasoning, first.calls, len(last.calls)) == ("Hm.", [], calls)
    assert first.reasoning + last.reasoning == ("Hm." if calls else thought)


def test_text_and_arguments_are_passed_on_as_they_come():
    reader = reader_for()
    assert reader.read(Generation("So <tool_", None, Usage())).content == "So"
    (part,) = reader.read(Generation('So <tool_call>{"name": "add", "arguments": {"a', None, Usage())).calls
    assert (part.name, part.arguments) == ("add", '{"a')


def test_without_parallel_calls_only_the_first_counts():
    assert read(TAGGED * 2, is_single=True) == ("", [ADD])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "7"),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, 7),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7"),
        ({"$ref": "#/$defs/Code", "maxLength": 5}, "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}], "maxLength": 5}, "7"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "7"),
        ({"enum": ["7", "8"], "nullable": True}, "7"),
        ({"enum": [1, "7"]}, "7"),
        ({"minimum": 1}, 7),
    ],
)
def test_between_tags_a_value_has_a_type_that_its_schema_allows(schema, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}
    reader = TaggedArguments(0, Pairs("<p=", ">", "</p>", ">", "</p>", ""), "</f>", parameters)
    assert json.loads(reader.read("<p=a>7</p></f>", True)) == {"a": value}


@pytest.mark.parametrize("text", ["'a'", '"a" + "b"'])
def test_between_tags_a_text_of_no_stated_type_keeps_its_quotes(text):
    reader = TaggedArguments(0, Pairs("<p=", ">", "</p>", ">", "</p>", ""), "</f>", {})
    assert json.loads(reader.read(f"<p=a>{text}</p></f>", True)) == {"a": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=" + ascii(["é\x1b😀", "\\x41 '\""]), ["é\x1b😀", "\\x41 '\""]),
        ("a='It's 5 o'clock'", "It's 5 o'clock"),
        ("a:{first name:<q>Bo<q>}", {"first name": "Bo"}),
    ],
)
def test_literals_are_read_as_templates_write_them(text, value):
    reader, text = LiteralArguments(0, "<q>"), text + ")"
    assert json.loads("".join(reader.read(text[: end + 1], False) for end in range(len(text)))) == {
        "a": value
    }


TRICKY = st.text('{}"\\ a<', max_size=6)
PIECES = TRICKY | st.sampled_from(
    [
        TAGGED,
        CALL,
        "<tool_call>",
        '{"name": "',
        '{"arguments": {}',
        "add",
        '"}',
        "[",
        ",",
        " ",
        "\n" * 20,
        "<think>",
        "</think>",
    ]
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(PIECES, max_size=6), st.dictionaries(TRICKY, TRICKY, max_size=3), st.integers(1, 9))
def test_any_output_reads_the_same_in_pieces(pieces, arguments, step):
    text = "".join(pieces)
    for tag in ("<tool_call>", ""):
        assert read(text, tag=tag) == read(text, range(0, len(text), step), tag=tag)
    call = json.dumps({"name": "add", "arguments": arguments})
    assert read(call, range(0, len(call), step), tag="") == ("", [("add", json.dumps(arguments))])
