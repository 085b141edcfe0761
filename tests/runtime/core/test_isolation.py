"""One request's trouble is its own."""

import io
import sys

import pytest
import torch
from PIL import Image

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, Origin, SamplingParams, ScoreRequest
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.requests.generate import TextRequest
from sglang_repro.runtime.worker import placement
from tests.support.engines import assert_nothing_held, greedy

POISON, WARM, SHARED = "~", "The quick brown fox jumps over the lazy dog", "Question: " * 6
HEALTHY = [SHARED + "yes", SHARED + "no or", WARM + " and", "Answer"]


def request(prompt, tokens=6, **fields):
    return GenerateRequest(prompt, SamplingParams.from_dict(greedy(tokens)), **fields)


def together(engine, requests):
    """Their futures, once all have ended. They arrive between the same two steps."""
    futures = engine._loop.ask(lambda _: list(map(engine.submit_generate, requests)))
    for future in futures:
        future.exception(timeout=60)
    return futures


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernels": "reference", "overlap": False},
        {"kernels": "reference", "step_tokens": 7},  # With overlap.
        {"draft": "lookup", "dtype": "bfloat16"},
        {"cache": "table"},
    ],
)
def test_a_token_that_gives_nan_fails_its_request_and_poisons_nobody(settings, tiny_model, monkeypatch):
    monkeypatch.setattr(placement, "ON_GPU", ("reference",))
    with sgl.Engine(tiny_model, **settings) as engine:
        (poison,), embed = engine.tokenizer.encode(POISON), Llama.embed

        def poisoned(self, tokens, positions):
            return embed(self, tokens, positions).masked_fill((tokens == poison)[:, None], torch.nan)

        monkeypatch.setattr(Llama, "embed", poisoned)
        choices = ScoreRequest(SHARED, ("yes or", "no"))
        expected = [future.result().text for future in together(engine, map(request, HEALTHY))]
        scores = [one.logprobs[0].logprob for one in engine.submit_score(choices).result().options]
        engine.flush_cache()
        engine.generate(WARM * 4, greedy(1))
        cached = engine.generate(WARM * 4, greedy(1))["meta_info"]["cached_tokens"]

        bad = [request(SHARED + POISON + " so"), request(WARM * 4 + POISON), request(SHARED + POISON + " so")]
        futures = together(engine, [*bad, *map(request, HEALTHY)])
        assert all("not finite" in str(future.exception()) for future in futures[:3])
        assert [future.result().text for future in futures[3:]] == expected
        assert engine.generate(WARM * 4, greedy(1))["meta_info"]["cached_tokens"] == cached > 0

        engine.flush_cache()
        engine.submit_hint(SHARED + POISON).result()  # It has no logits in which a NaN could show.
        again = [one.logprobs[0].logprob for one in engine.submit_score(choices).result().options]
        assert again == pytest.approx(scores, abs=0.05)
        writes_it = greedy(6, logit_bias={poison: 100})
        with pytest.raises(RuntimeError, match="not finite"):
            engine.generate(HEALTHY[0], writes_it)
        assert engine.generate(HEALTHY[0], greedy(6))["text"] == expected[0]
        assert_nothing_held(engine)


@pytest.mark.parametrize("name", ["seed", "top_k", "min_new_tokens", "max_new_tokens"])
def test_a_huge_integer_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name} must have at most"):
        SamplingParams(**{name: 10**4300})


class Picky(sgl.SchedulePolicy):
    def priority(self, sequence, cached_tokens):
        return int(sequence.origin.hints.get("rank", 0))


def test_a_bug_on_one_request_fails_it_alone_and_is_no_value_error(tiny_model, monkeypatch):
    reply = TextRequest.reply
    monkeypatch.setattr(
        TextRequest, "reply", lambda self: int("x") if len(self._output) == 2 else reply(self)
    )
    with sgl.Engine(tiny_model, schedule=Picky) as engine:
        engine.generate(WARM, greedy(1))
        odd = request("a", origin=Origin(hints={"rank": "high"}))
        healthy, *failed = together(engine, [request(WARM, 30), odd, request("b", 2)])
        assert [type(future.exception()) for future in failed] == [RuntimeError] * 2
        assert healthy.result().usage.cached_tokens > 0

        healthy = engine.submit_generate(request(WARM, 100))
        exits = engine.submit_generate(request("c"), lambda _: sys.exit())
        engine.submit_generate(request("d", 20)).add_done_callback(lambda _: sys.exit())
        assert isinstance(exits.exception(timeout=60), RuntimeError)
        assert healthy.result(timeout=60).usage.output_tokens == 100
        assert_nothing_held(engine)


@pytest.mark.parametrize("hook", ["on_arrival", "on_admit", "on_finish"])
def test_a_policy_that_fails_on_one_call_fails_no_other(tiny_model, hook):
    policy = type("Nosy", (sgl.SchedulePolicy,), {hook: lambda _, sequence: sequence.origin.hints["rank"]})
    ranked = Origin(hints={"rank": 1})
    with sgl.Engine(tiny_model, schedule=policy, eviction="adaptive") as engine:
        healthy, odd = together(engine, [request(WARM, 30, origin=ranked), request(SHARED, 2)])
        assert (type(odd.exception()), healthy.result().usage.output_tokens) == (KeyError, 30)
        assert engine.submit_generate(request(WARM, origin=ranked)).result().usage.cached_tokens > 0
        assert_nothing_held(engine)


def test_tenants_share_no_compiled_pattern(tiny_engine):
    def machine(salt):
        asked = GenerateRequest("a", SamplingParams(regex="[ab]"), origin=Origin(cache_salt=salt))
        waiting = tiny_engine.inputs.generate(asked)
        return waiting.compiling.result()

    assert machine("a") is machine("a") is not machine("b")


def test_tenants_share_no_encoded_picture(tiny_vision_model):
    Image.new("RGB", (32, 32), "red").save(picture := io.BytesIO(), "PNG")
    with sgl.Engine(tiny_vision_model) as engine:
        for number, salt in enumerate("aab"):
            engine.generate(f"{number}<image>", greedy(1), image_data=picture.getvalue(), cache_salt=salt)
        assert engine.stats()["encoded_pictures"] == 2
