"""What the harness itself costs for each call: `python -m sglang_repro.harness.benchmark`.

The server is another process, and answers at once. Its time is counted too, so this is an upper bound.
"""

import asyncio
import json
import multiprocessing
import re
import socket
import statistics

from sglang_repro.harness.data.workload import Task
from sglang_repro.harness.load.driver import run_repeat
from sglang_repro.lang.backends.openai import OpenAI
from sglang_repro.lang.primitives import gen
from sglang_repro.lang.program import function
from sglang_repro.lang.state import ProgramState

CALLS, ROUNDS = 1000, 5
_REPLY = {"choices": [{"text": " A", "finish_reason": "length"}], "usage": {"prompt_tokens": 1}}


@function
def _call(s: ProgramState) -> None:
    s += "word " * 500 + gen("answer", 1)


def _serve(listener: socket.socket) -> None:
    body = f"data: {json.dumps(_REPLY)}\n\ndata: [DONE]\n\n".encode()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while not reader.at_eof():
            try:
                head = await reader.readuntil(b"\r\n\r\n")
            except asyncio.IncompleteReadError:
                return
            await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    async def forever() -> None:
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(forever())


def main() -> None:
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        multiprocessing.Process(target=_serve, args=(listener,), daemon=True).start()
        tasks = [Task(str(number), _call, {}) for number in range(CALLS)]
        with OpenAI("any", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", stream=True) as api:
            for concurrency in (1, 64):
                costs = []
                for _ in range(ROUNDS):
                    repeat = run_repeat(tasks, api, concurrency, "calls")
                    if errors := [outcome.error for outcome in repeat.outcomes if outcome.error]:
                        raise SystemExit(f"error: {errors[0]}")
                    costs.append(repeat.duration_s / CALLS)
                print(f"{concurrency} at a time: {statistics.median(costs) * 1e3:.2f} ms a call")


if __name__ == "__main__":
    main()
