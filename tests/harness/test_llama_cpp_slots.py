from types import SimpleNamespace

import pytest

from sglang_repro.baselines.llama_cpp import _slots_and_tokens


@pytest.mark.parametrize(
    ("device", "room", "given", "expected"),
    [
        ("cpu", 20_000, None, (4, 20_000)),
        ("cpu", 20_000, 2, (2, 20_000)),
        ("cuda", 15_000, None, (4, 15_000)),
        ("cuda", 100_000, None, (24, 100_000)),
        ("cuda", 9_000_000, None, (64, 64 * 8192)),
        ("cuda", 100_000, 2, (2, 2 * 8192)),
    ],
)
def test_a_gpu_gets_the_slots_that_its_memory_holds(device, room, given, expected):
    model = SimpleNamespace(
        device=device,
        kv_tokens=room if device == "cpu" else None,
        config=SimpleNamespace(context_length=8192),
        kv_tokens_that_fit=lambda share: room,
    )
    assert _slots_and_tokens(model, given) == expected
