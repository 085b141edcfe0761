"""Synthetic request logs, clean or with one fault planted."""

import json
import random
import uuid
from datetime import datetime, timedelta

from sglang_repro.traffic.filler import words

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


def write_log(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
