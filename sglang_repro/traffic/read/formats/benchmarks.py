"""The data sets of load generators and of benchmarks: AIPerf, GuideLLM, ShareGPT and tau-bench."""

import re
from collections.abc import Iterator
from typing import Any

from sglang_repro.traffic.layout.synthetic_text import token_estimate
from sglang_repro.traffic.read.formats.apis import PATHS
from sglang_repro.traffic.read.formats.format import Entry, Format, Record, objects, parsed
from sglang_repro.traffic.read.messages import turns_of

_TEXT = "prompt|instruction|question|input|context|content|text"
_TURN = re.compile(rf"(?:{_TEXT})[-_](\d+)")


def _user_turn(text: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "adds_turns": True}


def _aiperf(record: Record) -> Iterator[Entry]:
    if "turns" in record:
        for turn in objects(record["turns"], "turns"):
            yield Entry(
                record | turn, _user_turn(turn.get("text") or turn.get("texts")) | {"is_own_record": True}
            )
    elif (text := record.get("text_input") or record.get("text")) is None:
        yield Entry(record)
    else:
        yield Entry(record, _user_turn(text) if record.get("session_id") is not None else {"prompt": text})


def _guidellm(record: Record) -> Iterator[Entry]:
    """Numbered columns, as in `prompt_0`, are the turns of one conversation."""
    turns = sorted((int(found[1]), key) for key in record if (found := _TURN.fullmatch(key)) and record[key])
    if not turns:
        yield Entry(record)
    shared = {key: value for key, value in record.items() if not re.search(r"[-_]\d+$", key)}
    for number, text in turns:
        own = {key[: -len(f"_{number}")]: v for key, v in record.items() if re.search(f"[-_]{number}$", key)}
        shared |= {key: own[key] for key in own.keys() & PATHS["system"].split("|")}
        yield Entry(shared | own, _user_turn(record[text]) | {"is_own_record": True})


def _replies(record: Record) -> Iterator[Entry]:
    """A request for each reply in a whole conversation."""
    logged = record.get("traj", record.get("conversations"))
    turns = turns_of(parsed(logged, is_prompt=True)) if logged else ()
    for at, turn in enumerate(turns):
        if turn["role"] == "assistant" and at and turns[at - 1]["role"] in ("user", "tool"):
            calls = [call["function"] for call in turn.get("tool_calls", ())]
            written = turn["content"] + "".join(call["name"] + call["arguments"] for call in calls)
            known = {"messages": turns[:at], "output_tokens": token_estimate(written), "is_own_record": True}
            yield Entry(record, known | {"next_tool": calls[0]["name"] if calls else None})


AIPERF = Format(
    "AIPerf",
    lambda keys: (
        keys & {"text_input", "turns"}
        or ("delay" in keys and keys & {"messages", "text"})
        or ("text" in keys and keys & {"timestamp", "output_length"} and not keys & {"messages", "prompt"})
    ),
    PATHS | {"think_time": "delay"},
    _aiperf,
    time_unit="ms",
    also_reads="text_input|text|texts|turns|type",
)
GUIDELLM = Format(
    "GuideLLM",
    lambda keys: (
        "messages" not in keys
        and (
            keys
            & {"output_tokens_count", "prompt_tokens_count", "input_tokens_count", "completion_tokens_count"}
            or ("prefix" in keys and keys & set(_TEXT.split("|")))
            or ("prompt" not in keys and any(map(_TURN.fullmatch, keys)))
        )
    ),
    PATHS | {"prompt": _TEXT},
    _guidellm,
    may_lack_prompts=True,
)
SHAREGPT = Format(
    "ShareGPT",
    lambda keys: "conversations" in keys and not keys & {"messages", "prompt"},
    {name: PATHS[name] for name in ("system", "tools", "time", "model")},
    _replies,
    also_reads="conversations",
)
TAU_BENCH = Format("tau-bench", lambda keys: "traj" in keys, {"tools": "tools"}, _replies, also_reads="traj")
