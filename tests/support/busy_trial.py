"""What a busy process beside the engine costs it: `python -m tests.support.busy_trial`."""

import random
import subprocess
import sys
import time
from statistics import median

import sglang_repro as sgl
from tests.support.engines import greedy

ROUNDS = 5
# Requests, shared tokens, own tokens, and tokens out.
SHAPES = {"one stream": (1, 0, 32, 64), "a batch": (16, 100, 8, 16), "prefill": (1, 0, 600, 1)}


def seconds(engine, requests, shared, own, outputs):
    prefix = random.choices(range(100, 40_000), k=shared)
    prompts = [prefix + random.choices(range(100, 40_000), k=own) for _ in range(requests)]
    started = time.perf_counter()
    engine.generate(input_ids=prompts, sampling_params=greedy(outputs))
    return time.perf_counter() - started


if __name__ == "__main__":
    with sgl.Engine() as engine:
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
