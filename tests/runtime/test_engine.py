import asyncio
import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, SamplingParams, ScoreRequest
from sglang_repro.runtime.worker.model_runner import ModelRunner
from tests.support.checkpoints import edit_config
from tests.support.engines import assert_nothing_held, greedy

ENDLESS = SamplingParams(4000, temperature=0, ignore_eos=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sampling_params": {"max_new_tokens": -1}}, "max_new_tokens must be at least 0"),
        ({"sampling_params": {"max_new_tokens": 1.5}}, "max_new_tokens must be an integer"),
        ({"sampling_params": {"temperature": -1}}, "temperature"),
        ({"sampling_params": {"temperature": float("nan")}}, "temperature"),
        ({"sampling_params": {"top_p": -0.1}}, "top_p"),
        ({"sampling_params": {"top_k": -2}}, "top_k"),
        ({"sampling_params": {"stop": [""]}}, "stop"),
        ({"sampling_params": {"stop": 3}}, "stop"),
        ({"sampling_params": {"temprature": 1}}, "temprature"),
        ({"sampling_params": "greedy"}, "must be a dict"),
        ({"sampling_params": [{}, {}]}, "1 prompts and 2"),
        ({"prompt": ""}, "empty"),
        ({"prompt": 7}, "must be a string"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "~" * 5000}, "5000 tokens, too long for the model's context of 4096"),
        ({"prompt": "~" * 50_000_000}, "characters"),
        ({"prompt": ["fine", "~" * 5000]}, "context"),
        ({"prompt": None}, "either"),
        ({"prompt": None, "input_ids": [1, 10**6]}, "vocabulary"),
        ({"prompt": None, "input_ids": [-1]}, "vocabulary"),
        ({"prompt": None, "input_ids": ["a"]}, "integers"),
        ({"image_data": b"x"}, "none of PNG"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_is_a_value_error_and_the_engine_goes_on(tiny_engine, arguments, cause, stream):
    with pytest.raises(ValueError, match=cause):
        tiny_engine.generate(**{"prompt": "The fox", "stream": stream} | arguments)
    assert tiny_engine.stats()["forward_passes"] == 0
    assert len(tiny_engine.generate("The fox", greedy(2))["output_ids"]) == 2


@pytest.mark.parametrize(
    "setting",
    [
        {"cache": "trie"},
        {"schedule": "no.such.Policy"},
        {"eviction": dict},
        {"kernels": "magic"},
        {"kv_tokens": 0},
        {"kv_tokens": 10**13},
        {"step_tokens": "many"},
        {"device": "tpu"},
        {"tree_attention": "no"},
        {"cash": "none"},
    ],
)
def test_a_bad_setting_is_named(tiny_model, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        sgl.Engine(tiny_model, **setting)


def test_the_pool_takes_exactly_what_fits(tiny_model):
    with sgl.Engine(tiny_model, kv_tokens=20) as engine:
        assert len(engine.generate(None, greedy(6), input_ids=[5] * 15)["output_ids"]) == 6
        for ids, tokens in (([5] * 15, 7), ([5] * 21, 1)):
            with pytest.raises(ValueError, match="kv_tokens=20"):
                engine.generate(None, greedy(tokens), input_ids=ids)


def test_output_ends_at_the_context_length(tiny_model, tmp_path):
    edit_config(shutil.copytree(tiny_model, tmp_path / "short"), max_position_embeddings=32)
    with sgl.Engine(tmp_path / "short") as engine:
        meta = engine.generate(None, greedy(100), input_ids=[5] * 30)["meta_info"]
    assert (meta["completion_tokens"], meta["finish_reason"]["type"]) == (2, "length")


@pytest.fixture
def gate(monkeypatch):
    """Lets the engine run one forward pass for each release; `entered` counts the passes begun."""
    run, gate = ModelRunner.launch, threading.Semaphore(0)
    gate.entered = threading.Semaphore(0)

    def gated_run(self, chunks):
        gate.entered.release()
        assert gate.acquire(timeout=30)
        return run(self, chunks)

    monkeypatch.setattr(ModelRunner, "launch", gated_run)
    return gate


@pytest.mark.parametrize(("passes", "computed"), [(2, 8), (7, 22)], ids=["in mid-prefill", "while decoding"])
def test_cancelling_running_and_queued_requests_twice_leaves_nothing_pinned(
    tiny_model, gate, passes, computed
):
    with sgl.Engine(tiny_model, step_tokens=4, kv_tokens=4020) as engine:
        running = engine.submit_generate(GenerateRequest((5,) * 20, ENDLESS))
        queued = engine.submit_generate(GenerateRequest((6,) * 4010, SamplingParams(1)))
        gate.release(passes - 1)
        for _ in range(passes):
            assert gate.entered.acquire(timeout=30)
        for future in (queued, running, queued, running):
            assert future.cancel()
        gate.release()
        assert engine.stats()["evictable_tokens"] == computed
        assert_nothing_held(engine)


def test_a_call_that_is_cancelled_before_it_starts_wakes_those_who_wait(tiny_engine):
    def submit_and_cancel(_):
        (future := tiny_engine.submit_generate(GenerateRequest("The fox", ENDLESS))).cancel()
        return future

    assert wait([tiny_engine._loop.ask(submit_and_cancel)], timeout=10).done


def test_a_turn_that_is_cancelled_while_it_is_tokenised_frees_its_session(tiny_engine, monkeypatch):
    turn, prepare, prepared = {"session_params": {"id": tiny_engine.open_session()}}, tiny_engine.prepare, []

    async def cancelled():
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        def interrupted(*arguments, **options):
            prepared.append(prepare(*arguments, **options))
            loop.call_soon_threadsafe(task.cancel)
            return prepared[0]

        monkeypatch.setattr(tiny_engine, "prepare", interrupted)
        with pytest.raises(asyncio.CancelledError):
            await tiny_engine.async_generate("The fox", greedy(2), stream=True, **turn)

    asyncio.run(cancelled())
    monkeypatch.undo()
    assert len(tiny_engine.generate("A dog", greedy(2), **turn)["output_ids"]) == 2


def test_closing_a_stream_cancels_it(tiny_engine):
    stream = tiny_engine.generate("The fox", greedy(4000), stream=True)
    next(stream)
    stream.close()
    assert_nothing_held(tiny_engine)
    assert tiny_engine.stats()["forward_passes"] < 4000


def test_a_streamed_batch_ends_with_the_results_of_a_plain_one(tiny_engine):
    prompts = ["The fox", "A dog"]
    last = {update["index"]: update for update in tiny_engine.generate(prompts, greedy(9), stream=True)}
    assert [last[0]["text"], last[1]["text"]] == [r["text"] for r in tiny_engine.generate(prompts, greedy(9))]


def test_a_failed_step_fails_its_calls_and_leaves_no_uncomputed_prefix(tiny_engine, monkeypatch):
    expected = tiny_engine.generate("The quick brown fox", greedy(5))
    tiny_engine.flush_cache()
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "launch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tiny_engine.generate("The quick brown fox", greedy(5))
    assert tiny_engine.generate("The quick brown fox", greedy(5)) == expected


def test_an_error_in_a_progress_callback_fails_that_call_alone(tiny_engine):
    healthy = tiny_engine.submit_generate(GenerateRequest("A dog", SamplingParams(50, ignore_eos=True)))
    broken = tiny_engine.submit_generate(GenerateRequest("The fox", ENDLESS), lambda _: 1 / 0)
    assert isinstance(broken.exception(timeout=30), ZeroDivisionError)
    assert healthy.result(timeout=30).usage.output_tokens == 50
    assert_nothing_held(tiny_engine)


def test_flushing_spares_a_running_request(tiny_engine):
    expected = tiny_engine.generate("The quick brown fox", greedy(60))["text"]
    for update in tiny_engine.generate("The quick brown fox", greedy(60), stream=True):
        tiny_engine.flush_cache()
        text = update["text"]
    assert text == expected


def test_shutdown_fails_what_is_in_flight_and_refuses_more(tiny_model):
    engine = sgl.Engine(tiny_model)
    future = engine.submit_generate(GenerateRequest("The fox", ENDLESS))
    engine.shutdown()
    engine.shutdown()
    assert "shut down" in str(future.exception(timeout=0))
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate("The fox")


def test_a_forgotten_engine_ends_its_thread(tiny_model):
    before = set(threading.enumerate())
    sgl.Engine(tiny_model).generate("The fox", greedy(1))
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "engine"]


def test_two_engines_and_many_threads_do_not_disturb_each_other(tiny_model, tiny_engine):
    prompts = [f"The quick brown fox jumps {number} times" for number in range(24)]
    expected = [result["output_ids"] for result in tiny_engine.generate(prompts, greedy(8))]
    with sgl.Engine(tiny_model, cache="none", tree_attention=False) as other, ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(lambda n: (other, tiny_engine)[n % 2].generate(prompts[n], greedy(8)), range(24))
        )
    assert [result["output_ids"] for result in results] == expected
    assert [result["meta_info"]["cached_tokens"] > 0 for result in results] == [False, True] * 12


def test_a_seed_gives_one_sample_alone_in_a_batch_and_under_preemption(tiny_model, tiny_engine):
    settings = [greedy(40, temperature=1.5, top_p=0.95, seed=seed) for seed in range(4)]
    alone = [tiny_engine.generate("The fox", one)["output_ids"] for one in settings]
    with sgl.Engine(tiny_model, kv_tokens=70) as engine:
        assert [result["output_ids"] for result in engine.generate(["The fox"] * 4, settings)] == alone
        assert engine.stats()["preemptions"] > 0
    unseeded = [r["output_ids"] for r in tiny_engine.generate(["The fox"] * 2, greedy(40, temperature=1.5))]
    assert len({tuple(ids) for ids in alone + unseeded}) == 6


def test_top_logprobs_start_with_the_greedy_token(tiny_engine):
    meta = tiny_engine.generate("The fox", greedy(3), return_logprob=True, top_logprobs_num=4)["meta_info"]
    assert [len(top) for top in meta["output_top_logprobs"]] == [4, 4, 4]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]


def test_scoring_computes_the_context_once_and_in_one_pass(tiny_engine):
    scores = tiny_engine.submit_score(ScoreRequest("~" * 50, ("^^^", "`", "||||"))).result()
    stats = tiny_engine.stats()
    assert (stats["forward_passes"], stats["computed_tokens"]) == (1, 50 + 2 + 3)
    assert (scores.usage.prompt_tokens, scores.usage.cached_tokens) == (158, 100)


def test_without_a_cache_scoring_reports_no_hits(tiny_model):
    with sgl.Engine(tiny_model, cache="none") as engine:
        assert (
            engine.submit_score(ScoreRequest("~" * 50, ("^^^", "`", "||"))).result().usage.cached_tokens == 0
        )


class NewestFirst:
    def priority(self, sequence, cached_tokens):
        return -sequence.arrival


@pytest.mark.parametrize("policy", [NewestFirst, NewestFirst(), "tests.runtime.test_engine.NewestFirst"])
def test_a_users_schedule_is_a_class_an_object_or_a_dotted_path(tiny_model, policy):
    with sgl.Engine(tiny_model, schedule=policy, step_tokens=4) as engine:
        updates = engine.generate(["~~~~", "^^^^", "||||"], greedy(1), stream=True)
        assert [update["index"] for update in updates] == [2, 1, 0]


def test_a_top_p_of_0_is_greedy(tiny_engine):
    narrowest, plain = tiny_engine.generate(["The fox"] * 2, [greedy(8, temperature=5, top_p=0), greedy(8)])
    assert narrowest["output_ids"] == plain["output_ids"]


def test_sglangs_keywords_turn_chunking_off_and_seed_the_sampling(tiny_model):
    samples = []
    for _ in range(2):
        with sgl.Engine(tiny_model, chunked_prefill_size=-1, random_seed=1) as engine:
            engine.generate(input_ids=[[5] * 1500, [6] * 600], sampling_params=greedy(1))
            assert (engine.stats()["forward_passes"], engine.stats()["computed_tokens"]) == (2, 2100)
            samples.append([one["text"] for one in engine.generate(["a"] * 2, greedy(9, temperature=2))])
    assert samples[0] == samples[1] != samples[0][::-1]
