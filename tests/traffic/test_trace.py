import gzip
import json
import re
from dataclasses import replace

import pyarrow.parquet
import pytest

from sglang_repro.protocol import common_prefix_length
from sglang_repro.traffic.layout.synthetic_prompts import token_ids
from sglang_repro.traffic.read import json_values, text_files
from sglang_repro.traffic.read.summary import CUT
from sglang_repro.traffic.read.trace import Trace
from tests.support.logs import agent_log, chat_log, write_log

RECORDS = chat_log(conversations=4, rules=5)
LINES = [json.dumps(record) for record in RECORDS]


def requests(path, **options):
    return [replace(request, line=0, file="", id=None) for request in Trace(path, **options)]


def as_parts(record):
    parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in record["messages"]]
    return record | {"messages": parts}


SAVED = {
    "bom": "\n".join(LINES).encode("utf-8-sig"),
    "utf-16": "\r\n".join(LINES).encode("utf-16"),
    "crlf and blank lines": "\r\n\r\n".join(["", *LINES, " "]).encode(),
    "gzip": gzip.compress("\n".join(LINES).encode()),
    "array": json.dumps(RECORDS, indent=2).encode(),
    "parts": "\n".join(json.dumps(as_parts(record)) for record in RECORDS).encode(),
    "newest first": "\n".join(LINES[::-1]).encode(),
    "out of order": "\n".join(LINES[1::2] + LINES[::2]).encode(),
    "in a body": "\n".join(json.dumps({"body": record}) for record in RECORDS).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_log_as_people_save_it_reads_like_a_clean_one(tmp_path, way):
    (tmp_path / "saved").write_bytes(SAVED[way])
    assert requests(tmp_path / "saved") == requests(write_log(tmp_path / "clean", RECORDS))


def test_tool_calls_and_their_results_keep_their_shapes(tmp_path):
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]},
        {"role": "tool", "content": "Rain"},
    ]
    (request,) = requests(write_log(tmp_path / "log", [{"messages": messages}]))
    _, asked, answered = request.messages
    assert [call["function"] for call in asked["tool_calls"]] == [{"name": "look", "arguments": "{}"}]
    assert answered == {"role": "tool", "content": "Rain", "tool_call_id": asked["tool_calls"][0]["id"]}


def test_sharegpt_mooncake_and_mapped_fields(tmp_path):
    turns = [{"from": who, "value": "Twelve chars"} for who in ("human", "gpt", "human", "gpt")]
    first, second = requests(write_log(tmp_path / "a", [{"conversations": turns}]))
    assert (len(first.messages), len(second.messages), first.output_tokens) == (1, 3, 3)
    assert first.conversation == second.conversation

    blocks = [{"timestamp": 1500 * n, "input_length": 600, "hash_ids": [7, n]} for n in range(2)]
    first, second = requests(write_log(tmp_path / "b", blocks))
    assert (second.time, list(second.blocks.ids), second.blocks.tokens) == (1.5, [7, 1], 600)
    assert common_prefix_length(token_ids(first.blocks, 0), token_ids(second.blocks, 1)) == 512

    (mapped,) = requests(write_log(tmp_path / "c", [{"obj": {"text": "Hi"}}]), fields={"prompt": "obj.text"})
    assert mapped.prompt == "Hi"


def test_a_window_and_a_sample_of_whole_conversations(tmp_path):
    log = write_log(tmp_path / "log", chat_log("timestamp", conversations=30, rules=5))
    assert [request.time for request in requests(log, since=61, until=183, time_unit="s")] == [61, 122]
    sampled = [request.conversation for request in requests(log, sample=0.5)]
    assert 5 < len(set(sampled)) < 25
    assert {sampled.count(conversation) for conversation in sampled} == {3}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"prompt": ', "not valid JSON"),
        ("[INFO] started", "not valid JSON"),
        ("2026-01-01 10:00:00 started", "expected a JSON object"),
        ('{"question": "Hi"}', "map a field"),
        ('{"model": "m", "input": []}', "empty"),
        ('{"model": "m", "input": ""}', "empty"),
        ('{"prompt": "half of a pair \\ud83d"}', "not valid Unicode"),
        ('{"prompt": "Hi", "max_tokens": -1}', "whole number"),
        ('{"prompt": "caf\udce9"}', "not UTF-8"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not image_url"),
        ('{"prompt": "Hi", "a": ' + "[" * 200 + "]" * 200 + "}", "limit is 100 levels"),
        ('{"a": ' + "[" * 100_000, "limit is 100 levels"),
        ('{"prompt": "' + "a" * 2**21 + '"}', "limit of 1 MiB"),
    ],
    ids=range(14),
)
def test_an_odd_record_is_counted_and_passed_over_unless_they_are_many(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(json_values, "MAX_VALUE_CHARACTERS", 2**20)
    (tmp_path / "log").write_text("\n".join([LINES[0], "", line, LINES[1]]), errors="surrogateescape")
    with pytest.raises(ValueError, match=f"line 3: .*{cause}"):
        requests(tmp_path / "log")
    (tmp_path / "log").write_text("\n".join([*LINES[:2], line, *LINES[2:9]]), errors="surrogateescape")
    summary = Trace(tmp_path / "log").summary
    assert (summary.requests, summary.as_json()["odd_records"]) == (9, 1)
    assert re.search(f"1 record, first at .*line 3: .*{cause}", "\n".join(summary.lines()))
    assert summary.warnings() == ["1 record passed over as unreadable"]


@pytest.mark.parametrize(
    ("head", "line"),
    [("", '{"prompt": "café ☕", "n": [true, 1e5]}'), ("prompt,output_tokens\n", '"café ☕",7')],
    ids=["json", "csv"],
)
def test_a_live_log_may_end_at_any_byte(tmp_path, head, line):
    for end in range(1, len(line.encode()) - 1):
        (tmp_path / "log").write_bytes(f"{head}{line}\n".encode() + line.encode()[:end])
        summary = Trace(tmp_path / "log").summary
        assert (summary.requests, summary.odd) == (1, {CUT: 1})


@pytest.mark.parametrize("piece", [7, 2**18])
@pytest.mark.parametrize(("margin", "indent"), [("", None), ("  ", None), ("", 2)])
def test_a_broken_record_takes_no_other_along(tmp_path, monkeypatch, piece, margin, indent):
    monkeypatch.setattr(text_files, "PIECE", piece)
    texts = [margin + json.dumps({"prompt": str(n), "tags": [{"a": 1}]}, indent=indent) for n in range(20)]
    texts[5], texts[6] = texts[5].replace(":", "", 1), texts[6][:-9]
    (tmp_path / "log").write_text("\n".join(texts))
    trace = Trace(tmp_path / "log")
    assert [int(one.prompt) for one in trace] == [*range(5), *range(7, 20)]
    assert trace.summary.odd.total() == 2


def test_the_rows_that_a_stray_quote_takes_along_all_count(tmp_path):
    (tmp_path / "log").write_text("prompt,output_tokens\n" + "a,1\n" * 20 + '"b,1\n' + "c,1\n" * 5)
    with pytest.raises(ValueError, match="line 22: not valid CSV"):
        requests(tmp_path / "log")


def test_parquet_reads_like_json(tmp_path):
    records = agent_log(conversations=2, turns=3)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "log.parquet")
    assert requests(tmp_path) == requests(write_log(tmp_path / "clean", records))


def test_the_copies_in_a_hidden_folder_are_not_read(tmp_path):
    (copies := tmp_path / ".logs" / ".ipynb_checkpoints").mkdir(parents=True)
    for folder in (copies, copies.parent):
        write_log(folder / "log.jsonl", RECORDS)
    assert Trace(copies.parent).summary.requests == len(RECORDS)


@pytest.mark.parametrize(
    "marks", [(".10.gz", ".2", ".1", ""), (".2026-01-09", ".2026-01-10", ""), ("-20260109", "")]
)
def test_rotated_files_are_read_oldest_first(tmp_path, marks):
    for mark in marks:
        write_log(tmp_path / f"log.jsonl{mark}", [{"prompt": f"in {mark}"}])
    assert [one.prompt for one in Trace(tmp_path)] == [f"in {mark}" for mark in marks]


def test_tenants_are_numbered_and_their_names_go_no_further(tmp_path):
    records = [{"prompt": "Hi", "user": f"{name}@example.com"} for name in ("zoe", "ann", "zoe")]
    assert [one.tenant for one in requests(write_log(tmp_path / "log", records))] == ["1", "2", "1"]
