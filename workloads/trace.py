"""Replays a log: a program for each conversation, which sends its logged prompts in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import sglang_repro as sgl
from sglang_repro.harness.data import DataSource
from sglang_repro.harness.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import GenerateRequest, SamplingParams, require_flag, require_integer
from sglang_repro.traffic.requests import Request
from sglang_repro.traffic.trace import Trace

REPLY = {"role": "assistant", "content": ""}


@sgl.function
def converse(s: ProgramState, requests: Sequence[Request]) -> None:
    """Past the language's text, since a logged prompt holds the logged replies and not this system's."""
    backend = s.backend
    started_at = backend.clock.now()
    for number, logged in enumerate(requests, 1):
        if logged.time:
            backend.clock.sleep(max(0.0, started_at + logged.time - backend.clock.now()))
        sampling = SamplingParams(logged.output_tokens or 1, temperature=0, ignore_eos=True)
        request = GenerateRequest(logged.prompt, sampling)
        if logged.messages:
            prompt = backend.render_chat(logged.messages, add_generation_prompt=True)
            request = replace(request, prompt=prompt, messages=(*logged.messages, REPLY))
        s[f"reply_{number}"] = s.send(request).text


def build(
    data: DataSource,
    path: str,
    size: int | None,
    fields: Mapping[str, str] | None,
    since: float | None,
    until: float | None,
    sample: float,
    seed: int,
    output_tokens: int,
    timed: bool,
    speed: float,
    keep_text: bool,
) -> Workload:
    require_integer("workload.output_tokens", output_tokens, 1)
    require_flag("workload.timed", timed)
    require_flag("workload.keep_text", keep_text)
    if not isinstance(speed, int | float) or not speed > 0:
        raise ValueError(f"workload.speed must be above 0, not {speed}")
    data.note_own()
    trace = Trace(Path(path), fields or {}, since, until, sample, seed)
    conversations: dict[str | None, list[Request]] = {}
    for request in trace:
        if timed and request.time is None:
            raise trace.problem(request.line, "workload.timed=true needs each request's time")
        if size is None or len(conversations) < size or request.conversation in conversations:
            conversations.setdefault(request.conversation, []).append(request)

    chosen = take(conversations.values(), size, None)
    if timed:
        chosen.sort(key=lambda requests: requests[0].time or 0)
    tasks, starts = [], [(requests[0].time or 0) for requests in chosen]
    for requests, start in zip(chosen, starts, strict=True):
        replayed = [
            Request(
                0,  # So that a fingerprint does not depend on the file's layout.
                one.prompt or one.text_of_blocks(),
                one.messages,
                output_tokens=output_tokens if one.output_tokens is None else one.output_tokens,
                time=((one.time or 0) - start) / speed if timed else None,
            )
            for one in requests
        ]
        tasks.append(Task(f"conversation/{requests[0].conversation}", converse, {"requests": replayed}))
    return Workload(
        "trace",
        tasks,
        stand_in="words made up from each block's hash" if any(one[0].blocks for one in chosen) else None,
        offsets=[(start - starts[0]) / speed for start in starts] if timed else (),
        needs=frozenset(["ignore_eos"]),
        is_private=not keep_text,
    )
