import random
import time

import sglang_repro as sgl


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
