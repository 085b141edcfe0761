import pytest
import torch

import sglang_repro as sgl
from sglang_repro.runtime.worker import capacity, placement
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def room_for_3000(monkeypatch):
    """Tokens of the tiny model's KV, less what its weights take."""
    monkeypatch.setattr(capacity, "SPARE_CPU_BYTES", 0)
    for module in (capacity, placement):
        monkeypatch.setattr(module, "available_bytes", lambda _: 3000 * 384)


def test_the_pool_leaves_room_for_the_host_tier_and_what_is_withheld(tmp_path, room_for_3000):
    model = write_checkpoint(tmp_path, dtype=torch.bfloat16)

    def pool(**settings):
        with sgl.Engine(model, dtype="float32", **settings) as engine:
            return engine.stats()["kv_tokens"]

    whole = pool()
    assert pool(host_kv_tokens=500) == whole - 500
    assert pool(mem_fraction_static=0.75) == whole - 750
    with pytest.raises(ValueError, match="host_kv_tokens=3000 does not fit"):
        pool(host_kv_tokens=3000)
    with pytest.raises(ValueError, match=r"mem_fraction_static=0\.1"):
        pool(mem_fraction_static=0.1)
