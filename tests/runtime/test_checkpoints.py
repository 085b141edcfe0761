"""Models with windows and recurrent state say what Transformers says, whatever the cache holds."""

import random
import shutil
from functools import partial
from typing import NamedTuple

import pytest
import torch
from transformers import AutoTokenizer

import sglang_repro as sgl
from sglang_repro.protocol import ScoreRequest
from sglang_repro.runtime.worker import placement
from tests.support.architectures import write_architecture
from tests.support.checkpoints import SMOLLM2, Judge, load_transformers, write_checkpoint
from tests.support.commands import call, read_result
from tests.support.engines import assert_nothing_held, assert_same_results, greedy
from tests.support.qwen3_5 import write_qwen3_5

WINDOWS = {"sliding_window": 8, "head_dim": 16, "num_hidden_layers": 5}
WINDOWS["layer_types"] = ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
MODELS = {
    "windowed": partial(write_checkpoint, family="ministral", **WINDOWS),
    "hybrid": write_qwen3_5,
    "gemma3_text": partial(write_architecture, model_type="gemma3_text"),
    "gpt_oss": partial(write_architecture, model_type="gpt_oss"),
}


class Tiny(NamedTuple):
    folder: object
    judge: Judge
    is_hybrid: bool


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3_text", "gpt_oss")]


@pytest.fixture(scope="module", params=["windowed", "hybrid", *SLOW])
def model(request, tmp_path_factory):
    MODELS[request.param](folder := tmp_path_factory.mktemp("model"))
    return Tiny(folder, load_transformers(folder), request.param == "hybrid")


def text(seed, length):
    return random.Random(seed).choices(range(3, 300), k=length)


def check(engine, judge, prompts, outputs=6):
    results = engine.generate(input_ids=prompts, sampling_params=greedy(outputs), return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        judge.assert_greedy(prompt, result)
    return results


def cached(results):
    return [result["meta_info"]["cached_tokens"] for result in results]


@pytest.mark.parametrize("options", [{}, {"step_tokens": 7, "kernels": "reference"}], ids=["whole", "chunks"])
def test_cold_again_a_second_turn_and_a_branch(model, options):
    prompt, judge = text(0, 50), model.judge
    with sgl.Engine(model.folder, kv_tokens=2000, **options) as engine:
        (first,) = check(engine, judge, [prompt])
        assert cached(check(engine, judge, [prompt + first["output_ids"] + text(1, 5)])) == [55]
        assert cached(check(engine, judge, [prompt[:-3] + text(2, 9)])) == [34 if model.is_hybrid else 47]
        assert cached(check(engine, judge, [prompt])) == [47 if model.is_hybrid else 49]
        branches = [cached(check(engine, judge, [prompt[:20] + text(seed, 30)])) for seed in (3, 9)]
        assert branches == [[0 if model.is_hybrid else 20], [20]]
        assert engine.stats()["uncheckpointed_tokens"] == (13 + 2 + 20 if model.is_hybrid else 0)
        together = check(engine, judge, [[5], *(text(5, 30) + text(seed, 3) for seed in (6, 7, 8))])
        assert cached(together) == [0, 0, 30, 30]
        assert_nothing_held(engine)


def test_a_pool_that_evicts_and_preempts(model):
    prompts = [text(0, shared) + text(seed, 20) for seed, shared in enumerate([40, 40, 15, 0, 0, 30], 1)]
    with sgl.Engine(model.folder, kv_tokens=105, step_tokens=7, admission="prompt") as engine:
        for _ in range(2):
            check(engine, model.judge, prompts, outputs=45)
        stats = engine.stats()
        assert min(stats["preemptions"], stats["evicted_tokens"], stats["uncheckpointed_tokens"]) > 0
        assert_nothing_held(engine)


def test_select_and_sessions_go_on_from_checkpoints(model):
    context, options = (
        "Question: which of these is the right answer to it?",
        (" the lazy dog", " the fox", " no"),
    )
    with sgl.Engine(model.folder, kv_tokens=2000) as engine:
        scores = engine.submit_score(ScoreRequest(context, options)).result()
        for option, score in zip(options, scores.options, strict=True):
            ids, count = engine.tokenizer.encode(context + option), len(score.logprobs)
            expected = model.judge.logprobs(ids[:-1], count)[range(count), ids[-count:]]
            torch.testing.assert_close(
                torch.tensor([one.logprob for one in score.logprobs]), expected, atol=1e-3, rtol=0
            )
        assert engine.stats()["computed_tokens"] < 2 * len(scores.context_ids)

        session = {"session_params": {"id": engine.open_session()}, "return_logprob": True}
        first = engine.generate(input_ids=text(0, 30), sampling_params=greedy(6), **session)
        second = engine.generate(input_ids=text(1, 4), sampling_params=greedy(6), **session)
        model.judge.assert_greedy(text(0, 30) + first["output_ids"] + text(1, 4), second)
        assert cached([second]) == [35]


@pytest.mark.parametrize("feature", ["overlap", "draft", "host"])
def test_jumps_with_each_feature_change_no_result_or_are_refused(model, feature, monkeypatch):
    prompts = ["The quick brown fox jumps over the lazy dog, and then", "The lazy", "Question: yes or no?"]
    settings = [greedy(40, regex="([a-z]{2}he answer is [0-9] )+"), greedy(50), greedy(50, stop="e")]
    options = {"overlap": {}, "draft": {"draft": "lookup"}, "host": {"host_kv_tokens": 500}}[feature]
    if model.is_hybrid and options:
        with pytest.raises(ValueError, match=f"{next(iter(options))} does not work with"):
            sgl.Engine(model.folder, **options)
        return
    monkeypatch.setattr(placement, "ON_GPU", ("cpu", "reference") if feature == "overlap" else ())
    with sgl.Engine(model.folder, jump_tokens="retokenize", kv_tokens=100, **options) as engine:
        first, again = (engine.generate(prompts, settings, return_logprob=True) for _ in range(2))
        assert_same_results(first, again)
        assert engine.stats()["jumped_tokens"] > 0
        model.judge.assert_greedy(engine.tokenizer.encode(prompts[1]), again[1])
        # What the rewritten reply has left in the cache is right too.
        ids = engine.tokenizer.encode(prompts[0]) + again[0]["output_ids"]
        check(engine, model.judge, [ids])
        assert_nothing_held(engine)


@pytest.mark.parametrize("rules", ["vllm", "sglang_upstream", "sglang_paper"])
def test_another_engines_rules_change_no_result(model, rules):
    with sgl.Engine(model.folder, engine=rules, kv_tokens=600) as engine:
        check(engine, model.judge, [text(0, 40) + text(seed, 20) for seed in (1, 2)])
        assert cached(check(engine, model.judge, [text(0, 40) + text(5, 9)])) == [
            32 if rules == "vllm" else 40
        ]
        assert_nothing_held(engine)


@pytest.mark.slow
def test_two_ranks_free_their_windows_alike(tmp_path):
    judge = load_transformers(MODELS["windowed"](tmp_path))
    with sgl.Engine(tmp_path, tp=2, kv_tokens=100) as engine:
        for seed in (1, 2, 1):
            check(engine, judge, [text(0, 30) + text(seed, 40), text(seed + 5, 70)])
        assert engine.stats()["evicted_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("log", ["tau_bench", "weka"])
def test_with_room_a_hybrid_is_within_3_points_of_the_optimum_though_its_template_drops_thinking(
    log, data_dir, tmp_path
):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.chat_template = (data_dir / "templates" / "qwen3.5.jinja").read_text()
    tokenizer.save_pretrained(tmp_path / "model")
    shutil.copy(data_dir / "gpu" / "configs" / "Qwen3.5-27B" / "config.json", tmp_path / "model")
    settings = ["system=simulated", "system.hardware=b200", "model.path=model", "repeats=1", "time_cap=null"]
    done = call(
        "run",
        *settings,
        "workload=trace",
        f"workload.path={data_dir.resolve() / log}",
        "out=out",
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    result, _ = read_result(tmp_path / "out")
    assert result["counts"]["uncheckpointed_tokens"] > 0
    assert result["metrics"]["hit_rate"] > result["metrics"]["optimal_hit_rate"] - 0.03
