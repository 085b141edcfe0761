"""Routers and disaggregated prefill, on virtual time."""

from itertools import pairwise

import pytest

import sglang_repro as sgl
from sglang_repro.runtime.simulation.engine import SimulatedEngine

PROMPT = tuple(n % 97 + 3 for n in range(200))


def ask(engine, prompt=PROMPT, outputs=5):
    sampling = sgl.SamplingParams(outputs, temperature=0, ignore_eos=True)
    return engine.submit_generate(sgl.GenerateRequest(prompt, sampling))


def together(engine, prompts, outputs=5):
    with engine.clock.program_turn():
        calls = [ask(engine, prompt, outputs) for prompt in prompts]
    return [call.result() for call in calls]


def simulated(model, **settings):
    return SimulatedEngine(model, "a10g", **{"kv_tokens": 2000, "replicas": 2} | settings)


def test_a_users_router_hears_of_first_tokens_and_ends_and_its_fault_fails_one_call(tiny_model):
    heard = []

    class Fixed(sgl.RouterPolicy):
        def __init__(self, index):
            self.index = index

        def choose(self, call, replicas):
            return self.index if len(call.tokens) > 1 else 7

        def on_first_token(self, call):
            heard.append(self.now())

        def on_finish(self, call):
            heard.append(self.now())

    with simulated(tiny_model, router=Fixed, router_params={"index": 1}) as engine:
        with pytest.raises(RuntimeError, match=r"Fixed\.choose"):
            ask(engine, (5,)).result()
        reply = ask(engine).result()
        assert heard == [reply.first_token_at, reply.token_times[-1]]
        assert (reply.service.replica, engine.stats()["calls_on_replica_1"]) == (1, 1)
        assert engine.info().details["router"].endswith("Fixed")


def test_kv_crosses_the_link_once_and_both_sides_keep_it(tiny_model):
    with simulated(tiny_model, replicas=1) as alone:
        expected = [ask(alone, prompt).result() for prompt in (PROMPT, (*PROMPT, *PROMPT[:40]))]
    waits = []
    for kv_link in (1e3, 2e3):
        with simulated(tiny_model, prefill_replicas=1, kv_link=kv_link) as engine:
            replies = [ask(engine, prompt).result() for prompt in (PROMPT, (*PROMPT, *PROMPT[:40]))]
            assert replies[1].usage.cached_tokens == 200
            assert [one.output_ids for one in replies] == [one.output_ids for one in expected]
            assert (replies[0].service.prefill_replica, replies[0].service.replica) == (0, 1)
            stats = engine.stats()
            assert stats["transferred_tokens"] == 199 + 39
            assert stats["computed_tokens"] == 200 + 40 + 2 * 5
            assert stats["free_tokens"] + stats["evictable_tokens"] == 4000
            waits.append([end - start for start, end in (one.service.transfer for one in replies)])
            assert replies[0].first_token_at > replies[0].service.transfer[1]
            assert ask(engine, outputs=1).result().service.replica == 0
    assert waits[0][0] == pytest.approx(2 * waits[1][0]) == pytest.approx(waits[0][1] * 199 / 39)


def test_transfers_take_turns_and_a_full_receiver_preempts_and_recovers(tiny_model):
    prompts = [(n, *PROMPT[:60]) for n in range(3, 9)]
    with simulated(tiny_model, prefill_replicas=1, kv_link=1e8, kv_tokens=250) as engine:
        replies = together(engine, prompts, outputs=60)
        assert [one.usage.output_tokens for one in replies] == [60] * 6
        assert sum(len(one.service.changes) // 2 for one in replies) == engine.stats()["preemptions"] > 0
    with simulated(tiny_model, prefill_replicas=1, kv_link=1e3) as engine:
        ends = sorted(one.service.transfer[1] for one in together(engine, prompts))
        gaps = [later - earlier for earlier, later in pairwise(ends)]
        assert gaps == pytest.approx([ends[0]] * 5, rel=0.05)


def test_a_call_that_is_cancelled_on_the_link_leaves_nothing_behind(tiny_model):
    with simulated(tiny_model, prefill_replicas=1, kv_link=1e3) as engine:
        with engine.clock.program_turn():
            call = ask(engine)
            engine.clock.sleep(0.5)
            assert call.cancel()
        assert ask(engine).result().usage.output_tokens == 5
        stats = engine.stats()
        assert (stats["calls_on_replica_1"], stats["free_tokens"] + stats["evictable_tokens"]) == (1, 4000)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"prefill_replicas": 2}, "one is left to decode"),
        ({"prefill_replicas": 1, "replicas": 1}, "one is left to decode"),
        ({"kv_link": 1e9}, "goes with prefill_replicas"),
        ({"router": "kv_cost", "router_params": {"overlap_score_weight": "x"}}, "must be a number"),
        ({"router": "collections.Counter"}, "lacks methods of RouterPolicy"),
    ],
)
def test_wrong_settings_are_refused(tiny_model, settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        simulated(tiny_model, **settings)


def test_the_real_engine_refuses_disaggregation_by_name(tiny_model):
    with pytest.raises(sgl.Unsupported, match="prefill_replicas"):
        sgl.Engine(tiny_model, replicas=2, prefill_replicas=1)
