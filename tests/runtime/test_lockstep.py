import random
import time

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, SamplingParams
from sglang_repro.runtime.calls.generate import GenerateCall
from sglang_repro.runtime.core import EngineCore
from sglang_repro.runtime.lockstep import LockstepClock
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.step import Reading


@sgl.function
def dawdle(s, number):
    for turn in range(3):
        time.sleep(random.SystemRandom().random() / 200)
        s += f"Question {number % 3}, turn {turn}, for {number}:" + sgl.gen(
            "reply", 3 + number, ignore_eos=True
        )
        s += "!" * len(s["reply"])


def test_work_counts_repeat_however_the_threads_are_timed(tiny_model):
    def work():
        with sgl.Engine(tiny_model, lockstep=True, kv_tokens=400, step_tokens=32) as engine:
            states = dawdle.run_batch([[n] for n in range(16)], backend=engine, num_threads=6, temperature=0)
            return engine.stats(), [state.get_meta_info("reply") for state in states]

    first = work()
    assert first[0]["evicted_tokens"] > 0
    assert work() == work() == first


def test_the_engine_steps_only_once_every_program_waits(tiny_model):
    @sgl.function
    def late(s, delay):
        time.sleep(delay)
        s += "The fox" + sgl.gen(max_tokens=1)

    with sgl.Engine(tiny_model, lockstep=True) as engine:
        late.run_batch([[0], [0.05], [0.1]], backend=engine)
        assert engine.stats()["forward_passes"] == 1


def test_a_cost_model_on_virtual_time_can_stand_in_for_the_model():
    class SecondPerToken(LockstepClock):
        time = 0.0

        def now(self):
            return self.time

        def run(self, chunks):
            self.time += sum(len(chunk.tokens) for chunk in chunks)
            return [[Reading(drawn=7) for _ in chunk.readouts] for chunk in chunks]

    world = SecondPerToken()
    core = EngineCore(lambda: EngineOptions().scheduler_factory()(100), runner=world, clock=world)
    request = GenerateRequest(tuple(range(10)), SamplingParams(3))
    call = GenerateCall(request, list(request.prompt), frozenset(), decode=lambda ids: "x" * len(ids))
    core.add(call)
    while not core.idle:
        core.step()
    assert (call.future.result().first_token_at, world.now()) == (10, 12)
