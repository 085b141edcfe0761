"""What a busy process costs the engine: `python -m sglang_repro.runtime.benchmarks.busy_neighbour`."""

import random
import subprocess
import sys
import time
from statistics import median

from sglang_repro.runtime.engine import Engine

ROUNDS = 5
# Requests, shared tokens, own tokens, and tokens out.
SHAPES = {"one stream": (1, 0, 32, 64), "a batch": (16, 100, 8, 16), "prefill": (1, 0, 600, 1)}


def seconds(engine: Engine, requests: int, shared: int, own: int, outputs: int) -> float:
    prefix = random.choices(range(100, 40_000), k=shared)
    prompts = [prefix + random.choices(range(100, 40_000), k=own) for _ in range(requests)]
    greedy = {"temperature": 0, "max_new_tokens": outputs, "ignore_eos": True}
    started = time.perf_counter()
    engine.generate(input_ids=prompts, sampling_params=greedy)
    return time.perf_counter() - started


def main() -> None:
    with Engine() as engine:
        for name, shape in SHAPES.items():
            kept = []
            for _ in range(ROUNDS):
                seconds(engine, *shape)  # The last round's load is forgotten in this one.
                quiet = seconds(engine, *shape)
                with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                    try:
                        kept.append(quiet / seconds(engine, *shape))
                    finally:
                        busy.kill()
            print(f"{name}: keeps {median(kept):.0%} of its speed ({min(kept):.0%} to {max(kept):.0%})")


if __name__ == "__main__":
    main()
