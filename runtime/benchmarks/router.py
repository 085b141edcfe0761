"""How many calls a second the router can place: `python -m sglang_repro.runtime.benchmarks.router`.

Prompts have one of 200 prefixes of 500 tokens, and 100 tokens of their own. Each replica has 8 calls in
flight, and every call that ends reports one eviction. Nothing is sent anywhere.
"""

import random
import time
from collections import deque

from sglang_repro.protocol import Clock
from sglang_repro.runtime.policies.routing.base import RoutedCall
from sglang_repro.runtime.policies.routing.prefix import PrefixRouter
from sglang_repro.runtime.policies.routing.router import Router
from sglang_repro.runtime.scheduling.sequence import TokenSequence

CALLS, KEPT = 8_000, 2_000


def calls_per_second(replicas: int, prompts: list[list[int]]) -> float:
    router = Router(PrefixRouter(), range(replicas), 600 * KEPT, Clock())
    running: deque[RoutedCall] = deque()
    held: list[deque[list[int]]] = [deque() for _ in range(replicas)]
    sequences, started = list(map(TokenSequence, prompts)), time.process_time()
    for sequence in sequences:
        running.append(router.place(sequence))
        if len(running) > 8 * replicas:
            own = held[(ended := running.popleft()).replica]
            own.append(ended.tokens[:501])
            router.hear_evictions(ended.replica, [own.popleft()] if len(own) * replicas > KEPT else [])
            router.hear_reply(ended, None)
            router.finish(ended)
    return len(prompts) / (time.process_time() - started)


def main() -> None:
    rng, vocabulary = random.Random(0), range(32_000)
    prefixes = [rng.choices(vocabulary, k=500) for _ in range(200)]
    prompts = [rng.choice(prefixes) + rng.choices(vocabulary, k=100) for _ in range(CALLS)]
    for replicas in (4, 64, 256):
        print(f"{replicas} replicas: {calls_per_second(replicas, prompts):,.0f} calls a CPU-second")


if __name__ == "__main__":
    main()
