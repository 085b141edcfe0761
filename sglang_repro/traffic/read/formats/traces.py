"""Public traces of production traffic. Most have hashes of blocks, or only lengths, in place of text."""

from collections.abc import Iterator
from itertools import count

from sglang_repro.traffic.read.formats.apis import PATHS
from sglang_repro.traffic.read.formats.format import FAILED, Entry, Format, Record, Skipped, objects
from sglang_repro.traffic.read.values import parse_duration

# A sub-agent starts within this many seconds of the reply that asked for it.
SPAWN_WITHIN = 2
WHOLE_PROMPTS = "each is read as a whole prompt, where AIPerf would add its session's earlier turns"


def _weka(record: Record) -> Iterator[Entry]:
    """Its hashes hold within one trace, unless `hash_id_scope` is global."""
    agents = count(1)
    known = {
        "block_size": record.get("block_size", 64),
        "is_own_record": True,
        "has_own_hashes": record.get("hash_id_scope") != "global",
    }

    def of_agent(entries: object, agent: int, origin: float) -> Iterator[Entry]:
        replied = 0.0
        for entry in objects(entries, "requests"):
            if (time := parse_duration(entry.get("t"), "s", "the time `t`")) is None:
                raise ValueError("each request needs its time `t`, in seconds")
            if "requests" in entry:
                # The published traces stamp a sub-agent with its end, and the format's docs with its start.
                began = time - (parse_duration(entry.get("duration_ms"), "ms", "duration_ms") or 0)
                start = began if 0 <= began - replied <= SPAWN_WITHIN else time
                yield from of_agent(entry["requests"], next(agents), origin + start)
            else:
                replied = time + (parse_duration(entry.get("api_time"), "s", "api_time") or 0)
                tool = "tool" if entry.get("stop") == "tool_use" else None
                yield Entry(entry, known | {"time": origin + time, "agent": agent, "next_tool": tool})

    return of_agent(record["requests"], 0, 0)


def _burstgpt(record: Record) -> Iterator[Entry | Skipped]:
    yield FAILED if str(record.get("Response tokens")).strip() in ("0", "0.0") else Entry(record)


MOONCAKE = Format(
    "Mooncake",
    lambda keys: keys & {"hash_ids", "input_length"} and not keys & {"messages", "prompt"},
    PATHS | {"hash_ids": "hash_ids", "block_size": "block_size", "think_time": "delay"},
    lambda row: [Entry(row, {"caveat": None if row.get("session_id") is None else WHOLE_PROMPTS})],
    time_unit="ms",
    may_lack_prompts=True,
)
BAILIAN = Format(
    "Bailian",
    lambda keys: {"chat_id", "input_length"} <= keys,
    PATHS | {"hash_ids": "hash_ids", "id": "chat_id", "parent": "parent_chat_id"},
    lambda record: [Entry(record, {"block_size": 16})],
    time_unit="s",
    may_lack_prompts=True,
)
WEKA = Format(
    "WEKA",
    lambda keys: "requests" in keys and keys & {"block_size", "models", "hash_id_scope"},
    {
        "hash_ids": "hash_ids",
        "input_tokens": "in",
        "output_tokens": "out",
        "duration": "api_time",
        "think_time": "think_time",
        "model": "model",
    },
    _weka,
    time_unit="s",
    also_reads="t|type|stop",
    may_lack_prompts=True,
)
LMCACHE = Format(
    "LMCache",
    lambda keys: {"input", "output"} <= keys and not keys & {"messages", "prompt", "instruction"},
    PATHS | {"prompt": "input", "output_text": "output"},
    time_unit="us",
)
AZURE = Format(
    "Azure",
    lambda keys: keys & {"contexttokens", "context_tokens"},
    PATHS | {"input_tokens": "ContextTokens", "output_tokens": "GeneratedTokens|" + PATHS["output_tokens"]},
    may_lack_prompts=True,
)
BURSTGPT = Format(
    "BurstGPT",
    lambda keys: "request_tokens" in keys,
    {
        "time": "Timestamp",
        "conversation": "Session ID",
        "duration": "Elapsed time",
        "model": "Model",
        "input_tokens": "Request tokens",
        "output_tokens": "Response tokens|" + PATHS["output_tokens"],
    },
    _burstgpt,
    time_unit="s",
    also_reads="Response tokens",
    may_lack_prompts=True,
)
