"""Our engine is known by what it is, under any name and through any subclass."""

import pytest

import sglang_repro as sgl
from sglang_repro.harness.systems.running import Systems
from tests.support.commands import call, read_result

PROGRAM = """
import sglang_repro as sgl

@sgl.function
def twice(s, n):
    s += f"Request {n}. The quick brown fox jumps over the lazy dog. " * 4
    s += sgl.gen("first", max_tokens=1) + " and" + sgl.gen("second", max_tokens=1)

inputs = [{"n": n} for n in range(3)]
"""
Engine = sgl.Engine


def make_engine(model_path):
    return sgl.Engine(model_path)


class AsksFirst(sgl.Engine):
    def submit_generate(self, request, on_progress=None):
        own = super().submit_generate(sgl.GenerateRequest("The", sgl.SamplingParams(1)))
        own.result(timeout=30)  # On the engine's thread, this would never end.
        return super().submit_generate(request, on_progress)


class Wrapper(sgl.Backend):
    def __init__(self, model_path, **settings):
        self._engine = engine = AsksFirst(model_path, **settings)
        self.clock, self.submit_score, self.render_chat = (
            engine.clock,
            engine.submit_score,
            engine.render_chat,
        )
        self.info, self.flush_cache, self.shutdown = engine.info, engine.flush_cache, engine.shutdown

    def submit_generate(self, request, on_progress=None):
        return self._engine.submit_generate(request, on_progress)


def measure(name, model, folder, *overrides):
    (folder / "twice.py").write_text(PROGRAM)
    own = ["workload=custom", "workload.path=twice.py", f"system._target_={__name__}.{name}"]
    done = call("run", *overrides, *own, f"model.path={model}", "repeats=1", "out=out", cwd=folder)
    assert done.returncode == 0, done.stderr


def test_under_another_name_it_gets_causes_and_a_companion(tiny_model, tmp_path):
    measure("Engine", tiny_model, tmp_path, "-m", "system.name=mine", "system.program_share=1,0.5")
    result, _ = read_result(tmp_path / "out" / "0_custom_sglang")
    assert (result["system"]["is_own_engine"], "causes" in result) == (True, True)
    assert read_result(tmp_path / "out" / "0_custom_sglang_first_2")[0]["is_companion"]


@pytest.mark.parametrize("name", ["Engine", "make_engine"])
def test_two_never_live_at_once(tiny_model, name):
    systems = Systems()
    first, second = (
        systems.ready({"_target_": f"{__name__}.{one}", "model_path": str(tiny_model)}, frozenset(), 1, None)[
            0
        ]
        for one in ("AsksFirst", name)
    )
    assert (bool(first.failure()), second.failure()) == (True, None)
    systems.close()


@pytest.mark.parametrize("name", ["AsksFirst", "Wrapper"])
def test_a_users_code_may_wait_for_a_call_of_its_own(tiny_model, tmp_path, name):
    """In later passes too, which have one more of the harness's wrappers around it."""
    load = ["mode=arrivals", "rate=50", "target.ttft=600", "steady.programs=10", "steady.seconds=0.01"]
    measure(name, tiny_model, tmp_path, *load)
    result, programs = read_result(tmp_path / "out")
    assert (result["system"]["is_own_engine"], len(programs) >= 10) == (name == "AsksFirst", True)
