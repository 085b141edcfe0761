import pytest

import sglang_repro as sgl
from sglang_repro.runtime.simulation.engine import SimulatedEngine

PROMPTS = [f"{'The quick brown fox. ' * 8 if n % 2 else 'Answer: yes or no? ' * 8}{n}" for n in range(10)]
EXACTLY = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("settings", [{}, {"kv_tokens": 130}, {"cache_depth": 9}], ids=str)
def test_the_simulator_does_the_engines_work_on_virtual_time(tiny_model, settings):
    settings = {"kv_tokens": 4096, "step_tokens": 64, "lockstep": True} | settings
    with (
        sgl.Engine(tiny_model, **settings) as real,
        SimulatedEngine(tiny_model, "a10g", **settings) as simulated,
    ):
        cached = [
            [out["meta_info"]["cached_tokens"] for out in engine.generate(PROMPTS, EXACTLY)]
            for engine in (real, simulated)
        ]
        assert cached[0] == cached[1]
        assert 0 < max(cached[0]) <= settings.get("cache_depth", 200)
        assert real.stats() == simulated.stats()
        assert simulated.clock.now() == pytest.approx(simulated.stats()["forward_passes"] * 1e-3, rel=0.2)
        assert "simulated" in simulated.info().warnings[0]
