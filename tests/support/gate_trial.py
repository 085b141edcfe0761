"""How often the regression gate is wrong on this machine: `python -m tests.support.gate_trial`.

It compares real servers of the default model: an unchanged one with its twin, with one whose forward passes
take a fifth longer, and with one that caches half of the shared prefix. Run nothing else meanwhile.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx2

from tests.support.commands import SERVE
from tests.support.servers import server_process

SLOWDOWN = 0.2
LOAD = ["workload=shared_prefix", "workload.size=4", "workload.output=16"]
TRIALS = {
    "unchanged": (SERVE, 20),
    "slowed": ([sys.executable, "-m", "tests.support.gate_trial"], 5),
    "fewer hits": ([*SERVE, "system.cache_depth=300"], 1),
}


def serve_slowly() -> None:
    from sglang_repro.runtime.worker.model_runner import ModelRunner
    from sglang_repro.serve import listen

    run = ModelRunner.launch

    def slowed(self: ModelRunner, chunks: Any) -> Any:
        started = time.perf_counter()
        outputs = run(self, chunks)
        time.sleep(SLOWDOWN * (time.perf_counter() - started))
        return outputs

    ModelRunner.launch = slowed
    listen()


def compare(urls: Sequence[str]) -> tuple[list[str], str]:
    """The checks that failed, and the verdict on speed."""
    for url in urls:
        httpx2.post(f"{url}/flush_cache").raise_for_status()
    with tempfile.TemporaryDirectory() as folder:
        options = ["--servers", *(f"{url}/v1" for url in urls), "--out", str(Path(folder, "out")), *LOAD]
        done = subprocess.run(
            [sys.executable, "-m", "sglang_repro.compare", *options], capture_output=True, text=True
        )
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()]
    verdicts = {row[1]: row[-1] for row in rows if len(row) == 5}
    if "speed" not in verdicts:
        raise SystemExit(f"compare failed: {done.stderr}")
    return [name for name, verdict in verdicts.items() if verdict.startswith("WORSE")], verdicts["speed"]


def main() -> None:
    with server_process(SERVE) as (_, old):
        for name, (command, times) in TRIALS.items():
            alarms = 0
            with server_process(command) as (_, new):
                for _ in range(times):
                    failed, speed = compare([old, new])
                    alarms += bool(failed)
                    print(f"  worse in: {', '.join(failed) or 'nothing'}; speed {speed}", flush=True)
            print(f"{name}: {alarms} of {times} comparisons failed the gate", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_slowly()
    else:
        main()
