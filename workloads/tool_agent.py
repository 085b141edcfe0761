"""An agent that calls tools: tau-bench's airline conversations (Yao et al., 2024)."""

import json
import random
from dataclasses import replace
from pathlib import Path

from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Workload, take
from sglang_repro.protocol import Message, require_integer
from sglang_repro.traffic.layout.synthetic_prompts import plain_text
from sglang_repro.traffic.layout.synthetic_text import sentences, words
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.requests import Request
from sglang_repro.workloads.trace import Planner, conversations_in

SIZES = {"small": 4, "paper": None}


def build(
    data: DataSource,
    scale: str,
    size: int | None,
    tool_seconds: float,
    user_seconds: float,
    max_characters: int | None,
) -> Workload:
    for name, seconds in (("tool_seconds", tool_seconds), ("user_seconds", user_seconds)):
        if type(seconds) not in (int, float) or not 0 <= seconds < float("inf"):
            raise ValueError(f"workload.{name} must be a number of at least 0, not {seconds!r}")

    if max_characters is not None:
        require_integer("workload.max_characters", max_characters, 1)

    def from_folder(folder: Path) -> list[list[Request]]:
        trace = Trace(folder / "tau_bench")
        data.warnings += trace.summary.warnings()
        return [requests for _, requests in sorted(conversations_in(trace, None))]

    def fits(request: Request) -> bool:
        return max_characters is None or len(plain_text(request)) <= max_characters

    def with_wait(request: Request) -> Request:
        is_result = bool(request.messages) and request.messages[-1]["role"] == "tool"
        return replace(request, think_time=tool_seconds if is_result else user_seconds)

    conversations = take(data.load(local=from_folder, hub=None, sample=_synthetic), size, SIZES[scale])
    fitting = [[one for one in requests if fits(one)] for requests in conversations]
    left_out = sum(map(len, conversations)) - sum(map(len, fitting))
    changes = [f"conversations cut at {max_characters} characters, by {left_out} turns"] * bool(left_out)
    changes += ["made-up waits for tools and users"] * bool(tool_seconds or user_seconds)
    planner = Planner(think=True)
    return Workload(
        "tool_agent",
        [planner.task(list(map(with_wait, requests))) for requests in fitting if requests],
        stand_in="; ".join(changes) or None,
        needs=frozenset(["ignore_eos"]),
    )


def _synthetic() -> list[list[Request]]:
    rng = random.Random(0)
    names = [f"{verb}_{thing}" for verb in ("find", "change") for thing in ("flight", "seat", "bag", "user")]
    schema = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
    functions = [{"name": name, "description": sentences(rng, 48), "parameters": schema} for name in names]
    tools = tuple(json.dumps({"type": "function", "function": function}) for function in functions)
    policy = sentences(rng, 600)

    def conversation(number: int) -> list[Request]:
        messages: list[Message] = [{"role": "system", "content": policy}]
        requests = []
        for turn in range(rng.randint(2, 5)):
            messages.append({"role": "user", "content": sentences(rng, 24)})
            requests.append(Request(0, messages=tuple(messages), output_tokens=16))
            function = {"name": rng.choice(names), "arguments": json.dumps({"id": words(rng, 2)})}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "content": sentences(rng, 120), "tool_call_id": call["id"]})
            requests.append(Request(0, messages=tuple(messages), output_tokens=36))
            messages.append({"role": "assistant", "content": sentences(rng, 36)})
        return [replace(request, conversation=str(number), tools=tools) for request in requests]

    return list(map(conversation, range(25)))
