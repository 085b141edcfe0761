"""2,000 mixed requests from 64 clients against the real command, on a pool that evicts all the time."""

import asyncio
import random
from collections import Counter

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import SERVE
from tests.support.servers import server_process, wait_until

CLIENTS, REQUESTS, ROUNDS = 64, 2000, 4
WORDS = ["the", "quick", "brown", "fox", "颜色", "answer", "10", "\n"]
MALFORMED = [
    b"{",
    b'{"text": 1}',
    b'{"text": "a", "beams": 2}',
    b'{"input_ids": [-1]}',
    b'{"text": "%s"}' % (b"~" * 900),
]


def mixed_request(rng):
    text = f"Topic {rng.randrange(6)}. " * 4 + " ".join(rng.choices(WORDS, k=rng.randint(1, 30)))
    common = {"max_tokens": rng.randint(1, 24), "stream": rng.random() < 0.5, "priority": rng.randint(0, 1)}
    return rng.choice(
        [
            (
                "/generate",
                {"text": [text, text + "?"], "sampling_params": {"max_new_tokens": 6, "stop": "e"}},
            ),
            ("/score", {"text": text, "choices": [" yes", " no way"]}),
            (
                "/v1/completions",
                {"prompt": text, "n": 2, "logprobs": 1, "echo": rng.random() < 0.2, **common},
            ),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **common}),
        ]
    )


async def client(url, numbers, outcomes):
    async with httpx2.AsyncClient(base_url=url, timeout=120, verify=False) as http:
        for number in numbers:
            rng = random.Random(number)
            if number % 10 == 0:
                outcomes[(await http.post("/generate", content=rng.choice(MALFORMED))).status_code] += 1
            elif number % 10 == 1:
                body = {
                    "prompt": f"{number}",
                    "max_tokens": 500,
                    "ignore_eos": True,
                    "stream": rng.random() < 0.5,
                }
                call = asyncio.ensure_future(http.post("/v1/completions", json=body))
                await asyncio.sleep(rng.random() / 20)
                call.cancel()
                await asyncio.wait([call])
                outcomes["cancelled"] += 1
            else:
                path, body = mixed_request(rng)
                response = await http.post(path, json=body)
                outcomes["error event" if 'data: {"error"' in response.text else response.status_code] += 1


@pytest.mark.slow
def test_the_soak(tiny_model, tmp_path, record_property):
    def metrics():
        families = text_string_to_metric_families(httpx2.get(f"{url}/metrics").text)
        return {family.name.removeprefix("sglang_"): family.samples[0].value for family in families}

    async def one_round(numbers):
        await asyncio.gather(*(client(url, numbers, outcomes) for _ in range(CLIENTS)))

    command = [*SERVE, f"model.path={tiny_model}", "system.kv_tokens=600"]
    outcomes, resident_mb, log = Counter(), [], tmp_path / "log"
    with log.open("w") as errors, server_process(command, stderr=errors) as (_, url):
        for first in range(0, REQUESTS, REQUESTS // ROUNDS):
            asyncio.run(one_round(iter(range(first, first + REQUESTS // ROUNDS))))
            resident_mb.append(metrics().get("process_resident_memory_bytes", 0) / 1e6)
        wait_until(lambda: metrics()["running_sequences"] == metrics()["queue_length"] == 0)
        idle = metrics()
        httpx2.post(f"{url}/flush_cache")
        flushed = metrics()
    record_property("resident MB after each round", resident_mb)
    assert outcomes == {200: 1600, 400: 200, "cancelled": 200}
    assert idle["evicted_tokens"] > 50 * 600
    assert idle["kv_free_tokens"] + idle["kv_evictable_tokens"] == flushed["kv_free_tokens"] == 600
    assert resident_mb[-1] - resident_mb[0] < 15
    assert "Traceback" not in log.read_text()
