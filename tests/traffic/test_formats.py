"""One exchange in every format, and the public traces."""

import base64
import json
from dataclasses import replace

import pandas as pd
import pytest

from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.requests import blocks_of, parsed_tool
from tests.support.logs import write_log

RULES, ASKED, FOUND = "Be brief.", "Where is my parcel?", "In Leeds"
SCHEMA = {"type": "object"}
TOOL = {"type": "function", "function": {"name": "track", "parameters": SCHEMA}}
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"n": 4}'}}
MESSAGES = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": ASKED},
    {"role": "assistant", "content": "<think>Look.</think>", "tool_calls": [CALL]},
    {"role": "tool", "content": FOUND, "tool_call_id": "c1"},
]
EPOCH = 1767261600


def openai(at):
    usage = {"prompt_tokens": 50, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 30}}
    reasoned = [*MESSAGES[:2], MESSAGES[2] | {"content": None, "reasoning_content": "Look."}, MESSAGES[3]]
    body = json.dumps({"messages": reasoned, "tools": [TOOL], "max_tokens": 4096})
    return {"timestamp": (EPOCH + at) * 10**6, "request": body, "response": {"usage": usage}}


def anthropic(at):
    use = {"type": "tool_use", "id": "c1", "name": "track", "input": {"n": 4}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": FOUND}]}
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 15, "cache_read_input_tokens": 30}
    return {
        "time": f"2026-01-01T10:00:{at:02}Z",
        "system": [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "track", "input_schema": SCHEMA}],
        "messages": [
            MESSAGES[1],
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Look."}, use]},
            {"role": "user", "content": [result]},
        ],
        "usage": usage | {"output_tokens": 7},
    }


def responses(at):
    return {
        "created_at": EPOCH + at,
        "instructions": RULES,
        "tools": [{"type": "function", **TOOL["function"]}],
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASKED}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
            {"type": "function_call", "id": "fc", "call_id": "c1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": FOUND},
        ],
        "usage": {"input_tokens": 50, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 30}},
    }


def litellm(at):
    return {
        "call_type": "acompletion",
        "startTime": EPOCH + at,
        "messages": MESSAGES,
        "model_parameters": {"tools": [TOOL]},
        "prompt_tokens": 50,
        "completion_tokens": 7,
        "response": {"usage": {"prompt_tokens_details": {"cached_tokens": 30}}},
    }


def langfuse(at):
    return {
        "type": "GENERATION",
        "trace_id": str(at),
        "start_time": f"2026-01-01 10:00:{at:02}.000000",
        "input": json.dumps({"messages": MESSAGES, "tools": [TOOL]}),
        "usage_details": {"input": 20, "input_cached_tokens": 30, "output": 7, "total": 57},
    }


def opentelemetry(at):
    call = {"type": "tool_call", "id": "c1", "name": "track", "arguments": {"n": 4}}
    messages = [
        {"role": "user", "parts": [{"type": "text", "content": ASKED}]},
        {"role": "assistant", "parts": [{"type": "reasoning", "content": "Look."}, call]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": FOUND}]},
    ]
    texts = {
        "gen_ai.system_instructions": [{"type": "text", "content": RULES}],
        "gen_ai.input.messages": messages,
        "gen_ai.tool.definitions": [{"type": "function", **TOOL["function"]}],
    }
    counts = {"input_tokens": 50, "output_tokens": 7, "cache_read.input_tokens": 30}
    attributes = [{"key": key, "value": {"stringValue": json.dumps(value)}} for key, value in texts.items()]
    attributes += [{"key": f"gen_ai.usage.{key}", "value": {"intValue": str(n)}} for key, n in counts.items()]
    spans = [{"startTimeUnixNano": str((EPOCH + at) * 10**9), "attributes": attributes}, {"name": "GET /"}]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


@pytest.fixture
def read(tmp_path):
    def read(*files, **options):
        return Trace([write_log(tmp_path / f"{n}.jsonl", one) for n, one in enumerate(files)], **options)

    return read


@pytest.mark.parametrize("record", [openai, anthropic, responses, litellm, langfuse, opentelemetry])
def test_every_api_and_gateway_gives_the_same_request(read, record):
    trace = read([record(30), record(0)])
    _, request = trace
    assert (list(request.messages), list(map(parsed_tool, request.tools))) == (MESSAGES, [TOOL])
    assert (request.input_tokens, request.cached_tokens, request.output_tokens) == (50, 30, 7)
    assert (request.time, request.line, trace.summary.warnings()) == (30, 1, [])
    assert record.__name__ in next(trace.summary.lines()).lower()


CLAUDE = {"input_tokens": 5, "cache_creation_input_tokens": 15, "cache_read_input_tokens": 30}
GPT = {"prompt_tokens": 50, "prompt_tokens_details.cached_tokens": 30, "cache_creation_input_tokens": 15}
EVENTS = [{"message": {"usage": CLAUDE}}, {"usage": {"input_tokens": None, "output_tokens": 7}}]


@pytest.mark.parametrize(
    "record",
    [
        {"usage": CLAUDE},
        {"usage": {"inputTokens": 5, "cacheCreationInputTokens": 15, "cacheReadInputTokens": 30}},
        {"call_type": "acompletion", "startTime": EPOCH, "metadata": {"usage_object": GPT}},
        {"prompt": "Hi", "response": [{"usage": None}, {"usage": GPT}]},
        {"prompt": "Hi", "response": "".join(f"data: {json.dumps(one)}\n\n" for one in EVENTS)},
        CLAUDE | {"output_tokens": 7},
        *({f"usage.{key}": n for key, n in (one | {"output_tokens": 7}).items()} for one in (CLAUDE, GPT)),
        *({f"gen_ai.usage.{key}": n for key, n in (CLAUDE | {"input_tokens": n}).items()} for n in (5, 50)),
    ],
)
def test_the_caches_reads_and_writes_are_counted_however_usage_is_saved(read, record):
    (request,) = trace = read([record])
    assert (request.input_tokens, request.cached_tokens, request.written_tokens) == (50, 30, 15)
    assert not trace.summary.ignored_fields


def test_a_request_without_a_time_has_its_replys(read):
    records = [{"request": {"prompt": "Hi"}, "response": {"created": EPOCH + at}} for at in (0, 30)]
    assert read(records).summary.span_s == 30


def test_what_is_no_request_or_is_not_read_is_named(read):
    others = [{"call_type": "aembedding"}, {"status": "failure"}, {"cache_hit": True}]
    summary = read([litellm(0) | {"colour": "red"}, *(litellm(1) | other for other in others)]).summary
    assert (summary.requests, summary.skipped.total(), summary.ignored_fields) == (1, 3, {"colour"})


MARKS = [
    "redacted-by-litellm",
    "[REDACTED]",
    "__REDACTED__",
    "*****",
    "<omitted>",
    "[Scrubbed due to 'auth']",
]


@pytest.mark.parametrize("mark", MARKS)
def test_a_redacted_log_has_lengths_only(read, mark):
    hidden = {"messages": [{"role": "user", "content": mark}]}
    trace = read([litellm(0) | hidden, anthropic(0) | hidden, langfuse(0) | {"input": mark}])
    assert [(one.has_prompt, one.input_tokens) for one in trace] == [(False, 50)] * 3


def test_a_chain_of_responses_is_followed_with_each_turns_own_instructions(read):
    reply = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "B"}]}]
    first = {"id": "r1", "model": "m", "instructions": "Old", "input": "A", "output": reply}
    second = {"id": "r2", "model": "m", "instructions": "New", "input": "C", "previous_response_id": "r1"}
    trace = read([first, second, second | {"id": "r3", "previous_response_id": "gone"}])
    assert ["".join(turn["content"] for turn in one.messages) for one in trace] == ["OldA", "NewABC", "NewC"]
    assert (trace.summary.conversations, len(trace.summary.warnings())) == (2, 1)


def test_a_batch_takes_its_lengths_from_its_output_and_alone_has_only_a_cap(read):
    asked = [{"custom_id": name, "body": {"prompt": name, "max_tokens": 9}} for name in "ab"]
    usages = {
        "b": {"prompt_tokens": 1, "completion_tokens": 2},
        "a": {"prompt_tokens": 1, "completion_tokens": 5},
    }
    answered = [{"custom_id": name, "response": {"body": {"usage": usage}}} for name, usage in usages.items()]
    assert [(one.prompt, one.output_tokens) for one in read(answered, asked)] == [("a", 5), ("b", 2)]
    assert {(one.output_tokens, one.max_tokens) for one in read(asked)} == {(None, 9)}


def test_the_sessions_of_load_generators_accumulate(read):
    aiperf = [
        {"session_id": "s", "text_input": "A", "output_length": 3, "timestamp": 0},
        {"session_id": "s", "text_input": "B", "delay": 1500},
    ]
    guidellm = [{"prompt_0": "A", "output_tokens_count_0": 3, "prompt_1": "B"}]
    for records in (aiperf, guidellm):
        _, second = read(records)
        asked, reply, again = (turn["content"] for turn in second.messages)
        assert (asked, len(reply.split()), again, second.conversation) == ("A", 3, "B", "0")
    assert list(read(aiperf))[1].think_time == 1.5
    (single,) = read([{"prefix": "Rules.", "prompt": "A", "output_tokens_count": 7}])
    assert (single.prompt, single.output_tokens) == ("Rules. A", 7)


@pytest.mark.parametrize(
    "table",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6805900,60,7\r\n"
        "2023-11-16 18:16:16.6805900,80,9\r\n",
        "March\n\ntimestamp;Model;Request tokens;Response tokens\n35;a;80;9\n9;a;70;0\n;;;\n5;a;60;7",
    ],
)
def test_tables_of_lengths(tmp_path, table):
    (path := tmp_path / "table").write_text(table)
    assert [(one.time, one.input_tokens, one.output_tokens) for one in Trace(path)] == [
        (0, 60, 7),
        (30, 80, 9),
    ]


def test_traces_that_each_count_from_zero_share_no_blocks_but_the_parts_of_one_do(read):
    first, later = ([{"timestamp": time, "hash_ids": [0, 1]}] for time in (0, 9))
    assert [len(read(first, other).summary.caches) for other in (first, later)] == [2, 1]


def test_bailian_has_blocks_of_16_seconds_and_parents(read):
    records = [
        {"chat_id": n, "parent_chat_id": parent, "timestamp": 2 * n, "input_length": 20, "hash_ids": [1, n]}
        for n, parent in enumerate([-1, -1, 0, 2])
    ]
    assert [(one.conversation, one.time, one.blocks.size) for one in read(records)][2:] == [
        ("0", 4, 16),
        ("0", 6, 16),
    ]


@pytest.mark.parametrize("spelt", [float, str])
def test_numbers_as_data_frames_write_them(read, spelt):
    (traced,) = read([langfuse(0) | {"usage_details": {"input": spelt(20), "output": spelt(7)}}])
    assert (traced.input_tokens, traced.output_tokens) == (20, 7)
    turns = [{"chat_id": n, "parent_chat_id": spelt(n - 1), "input_length": 20} for n in range(3)]
    assert read(turns).summary.conversations == 1
    calls = [{"t": spelt(time), "in": 64, "hash_ids": [1]} for time in (0, 30)]
    assert read([{"block_size": 64, "requests": calls}]).summary.span_s == 30


def test_times_without_a_unit_are_refused_only_where_they_matter(read):
    records = [{"prompt": "A", "timestamp": time} for time in (0, 3000)]
    assert (read(records).summary.requests, read(records).summary.span_s) == (2, None)
    with pytest.raises(ValueError, match="--time-unit"):
        list(read(records, until=5))
    assert read(records, time_unit="ms").summary.span_s == 3
    assert read([{"prompt": "A", "Timestamp (ms)": time} for time in (0, 3000)]).summary.span_s == 3


@pytest.mark.parametrize(
    ("date", "cause"),
    [("46023.41", "spreadsheet"), ("1/2/2026 10:00", "ISO 8601"), ("1.76726E+09", "spreadsheet")],
)
def test_dates_that_a_spreadsheet_has_spoilt_are_refused(read, date, cause):
    with pytest.raises(ValueError, match=cause):
        list(read([litellm(0) | {"startTime": date}], until=5))


@pytest.mark.parametrize(
    "head",
    [
        "Prompt,Output Tokens",
        "PROMPT,outputTokens",
        "Input Tokens,Output-Tokens",
        "promptTokens,completionTokens",
        "prompt,usage.completion_tokens",
        "Request.Prompt,Response.Usage.Completion_Tokens",
        "usage.input_tokens,usage.output_tokens",
    ],
)
def test_columns_in_any_spelling(tmp_path, head):
    (tmp_path / "log").write_text(f"{head}\n60,7\n")
    (request,) = Trace(tmp_path / "log")
    assert (request.prompt or str(request.input_tokens), request.output_tokens) == ("60", 7)


def test_counts_with_thousands_separators_and_gaps(read):
    records = [{"prompt": "A", "output_tokens": count} for count in ("1,200", "1 200", float("nan"))]
    assert [one.output_tokens for one in read(records)] == [1200, 1200, None]


@pytest.mark.parametrize("gap", ["NA", "n/a", "NaN", "NULL", "None", "\\N", "#N/A"])
def test_gaps_as_databases_and_data_frames_spell_them(tmp_path, gap):
    head = "prompt,session_id,tools,output_tokens,Cached Tokens,start_time\n"
    (tmp_path / "log").write_text(head + "".join(f"{gap},{gap},{gap},{gap},3,{EPOCH + n}\n" for n in (0, 9)))
    _, one = Trace(tmp_path / "log")
    assert (one.prompt, one.conversation, one.output_tokens, one.cached_tokens, one.time) == (
        gap,
        "1",
        None,
        3,
        9,
    )


def test_the_size_of_a_time_shows_its_unit_only_if_the_log_does_not_count_from_its_start(read):
    assert read([{"input_length": 9, "timestamp": EPOCH + n} for n in (0, 30)]).summary.span_s == 30
    assert read([{"input_length": 9, "timestamp": n} for n in (0, 2e9)]).summary.span_s == 2e6
    records = [{"prompt": text, "timestamp": n} for text, n in zip("abc", (0, 5e10, 2e11), strict=True)]
    assert [one.prompt for one in read(records)] == [*"abc"]


def test_a_question_that_is_json_is_text(read):
    (request,) = read([{"model": "m", "input": '{"city": "Leeds"}'}])
    assert request.messages == ({"role": "user", "content": '{"city": "Leeds"}'},)


def span(at):
    return opentelemetry(at)["resourceSpans"][0]["scopeSpans"][0]["spans"][0]


@pytest.mark.parametrize(
    ("record", "mark"),
    [
        *((litellm, {"cache_hit": flag}) for flag in ("True", "true", "t", 1)),
        (litellm, {"Cache Hit": "TRUE"}),
        (litellm, {"metadata": '{"status": "failure"}'}),
        (litellm, {"call_type": "aget_responses"}),
        (langfuse, {"level": "ERROR"}),
        (langfuse, {"metadata": {"cache_hit": "true"}}),
        (span, {"status": {"status_code": "ERROR"}}),
        (span, {"status": {"code": "2"}}),
        (span, {"status.status_code": "ERROR"}),
        (litellm, {"metadata.status": "failure"}),
        (openai, {"response": {"error": {"code": "rate_limit_exceeded"}}}),
        (anthropic, {"status_code": 529}),
    ],
)
def test_a_row_that_reached_no_model_is_skipped(read, record, mark):
    sound = [record(0) | {"cache_hit": flag, "error": None} for flag in ("False", "None")]
    summary = read([*sound, record(1) | mark]).summary
    assert (summary.requests, summary.skipped.total()) == (2, 1)


@pytest.mark.parametrize(("record", "key"), [(litellm, "id"), (langfuse, "id")])
def test_a_call_that_two_exports_both_hold_counts_once(read, record, key):
    calls = [record(at) | {key: name} for at, name in ((0, "a"), (0, "b"), (1, "a"))]
    summary = read(calls, calls[:2]).summary
    assert (summary.requests, summary.skipped.total()) == (3, 2)


@pytest.mark.parametrize(
    ("names", "outcomes", "expected"),
    [
        ("ab", [("a", None), ("b", 2)], [("1", 2)]),
        ("aba", [("a", None), ("b", 2), ("a", 3)], [("1", 2), ("2", 3)]),
        ("ab", [("a", None), ("b", 2), ("a", 3)], [("0", 3), ("1", 2)]),
        ("aa", [("a", 2), ("a", 3)], [("0", 2), ("1", 3)]),
    ],
    ids=["failed", "sent again", "only the second output is given", "ids are used again"],
)
def test_each_request_of_several_batches_gets_its_own_outcome(read, names, outcomes, expected):
    asked = [{"custom_id": name, "body": {"prompt": str(at)}} for at, name in enumerate(names)]
    answered = [
        {"custom_id": name, "response": n and {"usage": {"prompt_tokens": 1, "completion_tokens": n}}}
        for name, n in outcomes
    ]
    assert [(one.prompt, one.output_tokens) for one in read(asked, answered)] == expected


def test_a_reply_on_a_line_of_its_own_is_no_second_call(read):
    reply = {"choices": [], "usage": GPT}
    summary = read([{"prompt": "Hi"}, reply]).summary
    assert (summary.requests, summary.skipped.total(), read([reply] * 2).summary.requests) == (1, 1, 2)


def bare_attributes(at):
    return {"attributes": {one["key"]: next(iter(one["value"].values())) for one in span(at)["attributes"]}}


def flat_attributes(at):
    return bare_attributes(at)["attributes"]


def spend_row(at):
    body = json.dumps({"messages": MESSAGES, "tools": [TOOL]})
    return litellm(at) | {"messages": "{}", "model_parameters": None, "proxy_server_request": body}


def tools_in_a_column(at):
    definitions = {"track": json.dumps({"description": "", "parameters": json.dumps(SCHEMA)})}
    return langfuse(at) | {"input": json.dumps(MESSAGES), "tool_definitions": definitions}


def spend_row_with_messages(at):
    return spend_row(at) | {"messages": MESSAGES}


def an_event_for_each_message(at):
    def event(message):
        attributes = {key: json.dumps(v) if key == "tool_calls" else v for key, v in message.items()}
        role, attributes["id"] = attributes.pop("role"), attributes.pop("tool_call_id", None)
        return {"name": f"gen_ai.{role}.message", "attributes": attributes}

    attributes = {"gen_ai.operation.name": "chat", "gen_ai.tool.definitions": [TOOL]}
    return {"attributes": attributes, "events": [*map(event, MESSAGES), {"name": "gen_ai.choice"}]}


@pytest.mark.parametrize(
    "record",
    [
        span,
        bare_attributes,
        flat_attributes,
        an_event_for_each_message,
        spend_row,
        spend_row_with_messages,
        tools_in_a_column,
    ],
)
def test_other_exports_of_the_same_tools(read, record):
    (request,) = read([record(0)])
    assert (list(request.messages), list(map(parsed_tool, request.tools))) == (MESSAGES, [TOOL])


def in_a_body(at):
    body = anthropic(at) | {"cache_control": {"type": "ephemeral", "ttl": "1h"}, "cache_prompt": False}
    return {"response": {"usage": body.pop("usage")}, "request": body}


def langfuse_objects(at):
    return langfuse(at) | {"input": {"messages": MESSAGES, "tools": [TOOL]}}


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path[:-1]: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, inner in items for key, leaf in leaves(inner, f"{path}{name}.").items()}


TABLES = {
    "to_csv": lambda records, path: pd.DataFrame(records).to_csv(path),
    "json_normalize": lambda records, path: pd.json_normalize(records).to_csv(path),
    "leaves": lambda records, path: write_log(path, list(map(leaves, records))),
}


@pytest.mark.parametrize("way", TABLES)
@pytest.mark.parametrize(
    "records",
    [
        *([one(0), one(9)] for one in (in_a_body, litellm, langfuse_objects, opentelemetry, bare_attributes)),
        [responses(0), anthropic(9), anthropic(10) | {"error": {"type": "overloaded_error"}}],
        [{"conversations": [{"from": who, "value": "Hi"} for who in ("human", "gpt")]}],
        [{"input_length": 600, "hash_ids": list(range(2))}],
    ],
)
def test_a_log_that_went_through_a_table_gives_the_same_requests(read, tmp_path, records, way):
    def seen(trace):
        marks = [blocks_of(turn["content"])[1] for one in trace for turn in one.messages]
        return [replace(one, line=0, file="") for one in trace], marks

    TABLES[way](records, tmp_path / "table")
    assert seen(Trace(tmp_path / "table")) == seen(read(records))


def lengths(at):
    return {"time": EPOCH + at, "usage": openai(at)["response"]["usage"]}


def openai_objects(at):
    return openai(at) | {"request": json.loads(openai(at)["request"])}


@pytest.mark.parametrize("separator", ["_", "__", " "])
@pytest.mark.parametrize(
    "record", [openai_objects, anthropic, responses, litellm, langfuse, bare_attributes, lengths]
)
def test_columns_may_be_flattened_with_underscores(read, tmp_path, record, separator):
    pd.json_normalize([record(0)], sep=separator).to_csv(tmp_path / "table")
    (flat,), (nested,) = Trace(tmp_path / "table"), read([record(0)])
    assert replace(flat, line=0, file="") == replace(nested, line=0, file="")


def test_a_data_frames_json_by_columns_is_named(read):
    with pytest.raises(ValueError, match='orient="records"'):
        list(read([json.loads(pd.DataFrame([litellm(0)]).to_json())]))


@pytest.mark.parametrize(
    ("record", "key"),
    [(langfuse_objects, "input"), (responses, "input"), (litellm, "messages"), (anthropic, "system")],
)
def test_a_cell_that_is_cut_short_does_not_pass_for_text(read, record, key):
    with pytest.raises(ValueError, match="cut short"):
        list(read([record(0) | {key: json.dumps(record(0)[key])[:-9]}]))


@pytest.mark.parametrize(
    ("record", "key", "written"),
    [
        (openai, "response", json.dumps),
        (openai, "response", lambda reply: f"data: {{}}\n\ndata: {json.dumps(reply)}"),
        (litellm, "response", repr),
        (litellm, "model_parameters", json.dumps),
    ],
)
def test_another_cell_that_is_cut_short_is_reported(read, record, key, written):
    text = written(record(0)[key])
    trace = read([record(0) | {key: cell} for cell in (text, text[:-9], '{"n": 4} is the answer')])
    assert len(list(trace)) == 3
    assert trace.summary.warnings() == [f"1 request: their {key} is cut short, so what it holds is left out"]


def test_a_span_whose_values_have_every_kinds_key(read):
    value = {"stringValue": None, "intValue": "50"}
    (request,) = read([{"attributes": [{"key": "gen_ai.usage.input_tokens", "value": value}]}])
    assert request.input_tokens == 50


@pytest.mark.parametrize(
    "record",
    [
        spend_row(0) | {"proxy_server_request": in_a_body(0)["request"]},
        langfuse(0) | {"input": in_a_body(0)["request"]},
    ],
)
def test_a_gateway_keeps_the_settings_of_the_body_that_it_logs(read, record):
    (request,) = read([record])
    assert blocks_of(request.messages[-1]["content"])[1] == {0: "1h"}


def test_langfuse_counts_writes_by_their_life(read):
    usage = {"input": 5, "input_ephemeral_5m_input_tokens": 10, "input_ephemeral_1h_input_tokens": 20}
    (request,) = read([langfuse(0) | {"usage_details": usage}])
    assert (request.input_tokens, request.written_tokens, request.long_written_tokens) == (35, 30, 20)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_litellm_follows_the_previous_response(read, is_wrapped):
    wrapped = base64.b64encode(b"litellm:custom_llm_provider:openai;model_id:1;response_id:resp_1").decode()
    reply = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "B"}]}]
    response = {"id": f"resp_{wrapped}" if is_wrapped else "resp_1", "output": reply}
    first = {"call_type": "aresponses", "startTime": EPOCH, "messages": "A", "response": response}
    second = first | {"messages": "C", "response": {}, "model_parameters": {"previous_response_id": "resp_1"}}
    chats = [litellm(at) | {"id": f"chat{at}", "session_id": "s"} for at in (1, 2)]
    trace = read([first, second, *chats])
    _, continued, _, whole = trace
    assert ([turn["content"] for turn in continued.messages], list(whole.messages)) == ([*"ABC"], MESSAGES)
    assert (trace.summary.conversations, trace.summary.warnings()) == (2, [])


@pytest.mark.parametrize(
    "link",
    [
        {"proxy_server_request": {"input": "C", "previous_response_id": "r1"}},
        {"response": {"previous_response_id": "r1"}},
        {"model_parameters": {"conversation": "conv_1"}},
    ],
)
def test_litellm_follows_a_conversation_wherever_it_is_logged(read, link):
    call = {"call_type": "aresponses", "startTime": EPOCH}
    response = {"id": "r1", "output": [{"role": "assistant", "content": "B"}]}
    first = call | {"messages": "A", "response": response, "model_parameters": link.get("model_parameters")}
    _, continued = read([first, call | {"messages": "C"} | link])
    assert [turn["content"] for turn in continued.messages] == [*"ABC"]


@pytest.mark.parametrize(
    ("attributes", "events", "text"),
    [
        ({"gen_ai.prompt.0.role": "user"}, [], None),
        ({"gen_ai.input.messages": '[{"role": "user", "parts": []}]'}, [], None),
        ({}, [{"gen_ai.system": "openai"}], None),
        ({}, [{"gen_ai.event.content": '{"content": "Hi"}'}], "Hi"),
    ],
)
def test_a_span_has_a_prompt_only_if_its_content_was_captured(read, attributes, events, text):
    events = [{"name": "gen_ai.user.message", "attributes": one} for one in events]
    (request,) = read([{"attributes": attributes | {"gen_ai.usage.input_tokens": 50}, "events": events}])
    assert ([turn["content"] for turn in request.messages], request.input_tokens) == ([text] * bool(text), 50)


def test_spans_after_a_banner_are_no_table(tmp_path):
    log = write_log(tmp_path / "log", list(map(opentelemetry, range(10))))
    log.write_text("# exported\n" + log.read_text())
    assert Trace(log).summary.requests == 10


def test_a_mapped_field_may_have_dots_and_must_match(read):
    (request,) = read([{"a.b": {"c.d": ["Hi"]}}], fields={"prompt": "a.b.c.d.0"})
    assert request.prompt == "Hi"
    (request,) = read([{"prompt.size": 9}], fields={"input_tokens": "prompt.size"})
    assert request.input_tokens == 9
    with pytest.raises(ValueError, match="no record has 'when'"):
        list(read([{"prompt": "Hi"}], fields={"time": "when"}))


@pytest.mark.parametrize(
    ("folder", "format", "requests", "conversations", "minutes"),
    [
        ("mooncake", "Mooncake", 12031, 12031, 59),
        ("azure", "Azure", 5000, 5000, 17),
        ("weka", "WEKA", 243, 7, 45),
        ("lmcache", "LMCache", 76, 8, 9),
        ("tau_bench", "tau-bench", 363, 25, 0),
    ],
)
def test_the_public_traces(data_dir, folder, format, requests, conversations, minutes):
    summary = Trace(data_dir / folder).summary
    assert (summary.formats, summary.conversations) == ({format: requests}, conversations)
    assert (round((summary.span_s or 0) / 60), summary.warnings()) == (minutes, [])
