"""How many calls a second the router can place: `python -m sglang_repro.runtime.benchmarks.router`.

Prompts have one of 200 prefixes of 500 tokens, and 100 tokens of their own. Each replica has 8 calls in
flight, and every call that ends reports one eviction. Nothing is sent anywhere.
"""

import random
import time
from collections import deque

from sglang_repro.runtime.policies.routing.prefix import PrefixRouter

CALLS, KEPT = 20_000, 5_000


def calls_per_second(replicas: int, prompts: list[list[int]]) -> float:
    router = PrefixRouter(replicas)
    running: deque[tuple[int, list[int]]] = deque()
    held: list[deque[list[int]]] = [deque() for _ in range(replicas)]
    started = time.perf_counter()
    for prompt in prompts:
        running.append((router.place(prompt), prompt))
        if len(running) > 8 * replicas:
            replica, ended = running.popleft()
            held[replica].append(ended[:501])
            is_full = len(held[replica]) * replicas > KEPT
            router.finish(replica, ended, [held[replica].popleft()] if is_full else [])
    return len(prompts) / (time.perf_counter() - started)


def main() -> None:
    rng, vocabulary = random.Random(0), range(32_000)
    prefixes = [rng.choices(vocabulary, k=500) for _ in range(200)]
    prompts = [rng.choice(prefixes) + rng.choices(vocabulary, k=100) for _ in range(CALLS)]
    for replicas in (4, 64, 256):
        print(f"{replicas} replicas: {calls_per_second(replicas, prompts):,.0f} calls a second")


if __name__ == "__main__":
    main()
