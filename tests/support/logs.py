"""Synthetic request logs, clean or with one fault planted."""

import copy
import json
import random
import uuid
from datetime import datetime, timedelta

from sglang_repro.traffic.layout.synthetic_text import words

FAULTS = ("timestamp", "id", "reordered_tools", "reordered_json_keys", "rewritten_history")


def chat_log(fault=None, conversations=12, turns=3, rules=200):
    fixed, rng = random.Random(0), random.Random(1)
    policy = words(fixed, rules)
    profile = {name: words(fixed, 3) for name in ("plan", "region", "tone", "owner", "product", "channel")}
    tools = [
        {"type": "function", "function": {"name": name, "description": words(fixed, 12), "parameters": {}}}
        for name in ("search", "refund", "escalate", "translate", "remind")
    ]
    records = []
    for _ in range(conversations):
        history, session = [], uuid.UUID(int=rng.getrandbits(128))
        for turn in range(turns):
            seconds = 61 * len(records)
            keys = rng.sample(list(profile), len(profile)) if fault == "reordered_json_keys" else profile
            opening = {
                "timestamp": f"It is {datetime(2026, 3, 1) + timedelta(seconds=seconds)}. ",
                "id": f"Session {session}. ",
            }.get(fault, "")
            system = (
                f"You are a help desk. {opening}{json.dumps({key: profile[key] for key in keys})} {policy}"
            )
            history.append({"role": "user", "content": words(rng, 60)})
            if fault == "rewritten_history" and turn:
                history[0] = {"role": "user", "content": f"In short: {words(rng, 12)}"}
            records.append(
                {
                    "messages": [{"role": "system", "content": system}, *history],
                    "tools": rng.sample(tools, len(tools)) if fault == "reordered_tools" else tools,
                    "max_tokens": 2,
                    "timestamp": seconds,
                }
            )
            history.append({"role": "assistant", "content": words(rng, 60)})
    return records


def text(tokens, seed):
    return words(random.Random(repr(seed)), tokens)


def vendor_log(calls, wait_s=10, own=20, **request):
    """Requests that are alike but for a question of `own` tokens."""
    return [
        {
            "timestamp": (datetime(2026, 3, 1) + timedelta(seconds=call * wait_s)).isoformat(),
            "model": "claude-sonnet-4-5",
            "messages": [{"role": "user", "content": text(own, ("question", call))}],
            **request,
        }
        for call in range(calls)
    ]


def write_log(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def agent_log(*faults, conversations=4, turns=7):
    """An agent that thinks and calls a tool in every turn. Each fault is a function that changes a record."""
    fixed, rng, chance = random.Random(0), random.Random(1), random.Random(2)
    policy = words(fixed, 150)
    tools = [
        {"type": "function", "function": {"name": f"tool_{number}", "description": words(fixed, 20)}}
        for number in range(8)
    ]
    records = []
    for _ in range(conversations):
        messages = [{"role": "system", "content": policy}, {"role": "user", "content": words(rng, 30)}]
        for turn in range(turns):
            records.append({"messages": copy.deepcopy(messages), "tools": list(tools)})
            for fault in faults:
                fault(records[-1], chance)
            call = {
                "id": str(turn),
                "function": {"name": f"tool_{turn}", "arguments": f'{{"n": {len(records)}}}'},
            }
            messages.append(
                {"role": "assistant", "content": f"<think>{words(rng, 40)}</think>", "tool_calls": [call]}
            )
            messages.append({"role": "tool", "content": words(rng, 60), "tool_call_id": call["id"]})
    return records


def weka_trace(turns=3):
    """Each turn adds four blocks after 100 s of thought. A sub-agent starts at 30 s, and ends last."""

    def requests(first_id, count, wait):
        return [
            {
                "t": n * (wait + 10),
                "in": 256 * (n + 1) + 9,
                "out": 8,
                "hash_ids": list(range(first_id, first_id + 4 * (n + 1))),
                "api_time": 10,
                "think_time": wait * bool(n),
                "stop": "tool_use",
            }
            for n in range(count)
        ]

    first, *rest = requests(1, turns, 100)
    return {
        "block_size": 64,
        "requests": [first, {"t": 30, "type": "subagent", "requests": requests(900, 2, 400)}, *rest],
    }
