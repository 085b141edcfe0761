"""How often the gate is wrong on this machine: `python -m sglang_repro.runtime.benchmarks.regression_gate`.

It compares real servers of the default model: an unchanged one with its twin, with one whose forward passes
take a fifth longer, and with one that caches half of the shared prefix. Run nothing else meanwhile.
"""

import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import httpx2

from sglang_repro.runtime.worker.model_runner import ModelRunner

SLOWDOWN = 0.2
LOAD = ["workload=shared_prefix", "workload.size=4", "workload.output=16"]
SERVE = ["sglang_repro.serve"]
TRIALS = {
    "unchanged": (SERVE, 20),
    "slowed": (["sglang_repro.runtime.benchmarks.regression_gate"], 5),
    "fewer hits": ([*SERVE, "system.cache_depth=300"], 1),
}


def serve_slowly() -> None:
    launch = ModelRunner.launch

    def slowed(*arguments: Any) -> Any:
        started = time.perf_counter()
        outputs = launch(*arguments)
        time.sleep(SLOWDOWN * (time.perf_counter() - started))
        return outputs

    with mock.patch.object(ModelRunner, "launch", slowed):
        runpy.run_module(SERVE[0], run_name="__main__")


@contextmanager
def server(command: Sequence[str]) -> Iterator[str]:
    """Its URL, on a free port."""
    with subprocess.Popen([sys.executable, "-m", *command, "port=0"], stdout=subprocess.PIPE) as process:
        try:
            if not (announcement := process.stdout and process.stdout.readline()):
                raise SystemExit("a server did not start")
            yield announcement.decode().split()[-1]
        finally:
            process.terminate()


def compare(urls: Sequence[str]) -> tuple[list[str], str]:
    """The checks that failed, and the verdict on speed."""
    for url in urls:
        httpx2.post(f"{url}/flush_cache").raise_for_status()
    with tempfile.TemporaryDirectory() as out:
        command = ["sglang_repro.compare", "--servers", *(f"{url}/v1" for url in urls), "--out", out, *LOAD]
        done = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()]
    verdicts = {row[1]: row[-1] for row in rows if len(row) == 5}
    if "speed" not in verdicts:
        raise SystemExit(f"compare failed: {done.stderr}")
    return [name for name, verdict in verdicts.items() if verdict.startswith("WORSE")], verdicts["speed"]


def main() -> None:
    with server(SERVE) as old:
        for name, (command, times) in TRIALS.items():
            alarms = 0
            with server(command) as new:
                for _ in range(times):
                    failed, speed = compare([old, new])
                    alarms += bool(failed)
                    print(f"  worse in: {', '.join(failed) or 'nothing'}; speed {speed}", flush=True)
            print(f"{name}: {alarms} of {times} comparisons failed the gate", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:  # These are a server's settings: `main` has started it as the slowed one.
        serve_slowly()
    else:
        main()
