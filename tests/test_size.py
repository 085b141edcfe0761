"""`sglang-repro size`, on small synthetic logs."""

import json
import shutil
from itertools import islice

import pytest

from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.inputs.presets import checkpoint_named
from sglang_repro.runtime.simulation import replica_load
from sglang_repro.runtime.simulation.deployment import deploy
from sglang_repro.runtime.simulation.offered_traffic import Call, Conversation, Traffic
from tests.support.commands import call
from tests.support.logs import write_log

CONFIG = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 8192, "intermediate_size": 28672}
CONFIG |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
CONFIG |= {"max_position_embeddings": 8192}
TARGETS = ["--ttft", "0.5", "--tpot", "0.2"]


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(replica_load, "FIRST_CALLS", 60)
    monkeypatch.setattr(replica_load, "ENOUGH_CALLS", 60)


@pytest.fixture
def size(tmp_path):
    """A request a second, of 1,024 tokens, of which so many blocks of 64 are the same in all."""
    (model := tmp_path / "my model").mkdir()

    def size(*arguments, shared=0, length=1024, **config):
        (model / "config.json").write_text(json.dumps(CONFIG | config))
        lines = [
            {"timestamp": 1000 * n, "input_length": length, "output_length": 4}
            | {"hash_ids": [*range(shared), *range(100 * (n + 1), 100 * (n + 1) + length // 64 - shared)]}
            for n in range(30)
        ]
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return call("size", "log.jsonl", "--model", model.name, "--block-size", 64, *arguments, cwd=tmp_path)

    return size


def answer(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_prices_decide_and_sharing_saves_replicas(size):
    def best(*prices, **log):
        search = ["--rate", 40, "--tp", 4, "--quantization", "auto", "--top", 2, "--json"]
        return answer(size(*TARGETS, *search, "--price", *prices, **log))["options"]

    cheap, dear = best("a100=1", "h100=9")
    assert (cheap["hardware"], dear["hardware"]) == ("a100", "h100")
    assert cheap["gpus"] == 4 * cheap["replicas"] == cheap["price_per_hour"] > dear["gpus"]
    assert all(one["margin"] >= 0 and one["ttft_s"] <= 0.5 and one["hit_rate"] == 0 for one in (cheap, dear))
    (sharing,) = best("a100=1", shared=12)
    assert sharing["replicas"] < cheap["replicas"] / 2
    assert sharing["hit_rate"] == pytest.approx(0.75 * 29 / 30, abs=0.02)  # Each pass starts cold.
    assert sharing["cold_ttft_s"] > sharing["ttft_s"] / 2


def test_it_shows_the_command_the_cold_turns_and_the_error_at_the_logs_own_rate(size):
    shown = size(*TARGETS, "--hardware", "h100", "--tp", 1, 2, "--quantization", "fp8", "--top", 1).stdout
    assert "1.03 conversations" in shown
    assert "vllm serve 'my model' --enable-prefix-caching --tensor-parallel-size" in shown
    assert all(part in shown for part in ("--quantization fp8", "Cold first turns take", "This is simulated"))


def test_a_quantised_checkpoint_is_started_as_it_is_and_hashes_need_no_tokenizer(size):
    search = ["--hardware", "h200", "--tp", 1, "--quantization", "fp8", "--kv-dtype", "fp8", "--json"]
    stated = {"quant_method": "awq", "bits": 4}
    result = answer(size(*TARGETS, *search, "--engine", "sglang_upstream", quantization_config=stated))
    (option,) = result["options"]
    assert option["command"].endswith("--tp-size 1 --kv-cache-dtype fp8_e4m3")
    assert result["warnings"] == []


def test_our_own_engine_is_sized_only_as_it_would_start(size):
    search = [*TARGETS, "--engine", "sglang", "--hardware", "h200", "--tp", 2, "--json"]
    (option,) = answer(size(*search))["options"]
    assert option["command"] == "sglang-repro serve model.path='my model' device=cuda system.tp=2"
    for config in ({"model_type": "olmo2"}, {"quantization_config": {"quant_method": "fp8"}}):
        assert "--engine sglang needs" in size(*search, **config).stderr


def test_if_nothing_fits_it_says_what_binds(size):
    search = ["--hardware", "a100", "--tp", 1, 4, "--quantization", "auto", "--json"]
    result = answer(size("--ttft", 5, "--tpot", 0.001, *search))
    too_small, too_slow = (one["cause"] for one in result["binds"])
    assert (result["options"], "the weights need" in too_small) == ([], True)
    assert too_slow.startswith("--tpot 0.001 binds")


@pytest.mark.parametrize(
    ("arguments", "length", "cause"),
    [
        (["--hardware", "h101"], 64, "hardware=h101 is not known"),
        (["--price", "a100=1", "--hardware", "h100"], 64, "none for h100"),
        (["--rate", "nan"], 64, "must be above 0"),
        ([], 8192, "the longest call has 8,196 tokens"),
    ],
)
def test_bad_input_is_refused_before_the_search(size, arguments, length, cause):
    done = size(*TARGETS, *arguments, length=length)
    assert (bool(done.returncode), cause in done.stderr) == (True, True), done.stderr


def test_a_request_that_the_template_refuses_is_passed_over(tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text(
        "{{ messages[0].content if messages[0].role == 'user' else raise_exception('a user goes first') }}"
    )
    roles = ["assistant", *["user"] * 9]
    write_log(tmp_path / "log", [{"messages": [{"role": one, "content": "Hi"}]} for one in roles])
    search = ["--rate", 1, "--hardware", "a10g", "--tp", 1, "--top", 1, "--output-tokens", 1, "--json"]
    done = call("size", "log", "--model", "model", *TARGETS, *search, cwd=tmp_path)
    assert answer(done)["warnings"] == ["1 record passed over as unreadable"]
    assert "first at log, line 1" in done.stderr


@pytest.mark.parametrize(("wait_s", "hit_rate"), [(1, 0.6), (3600, 0.4)])
def test_a_wait_that_outlasts_the_cache_costs_the_history_and_does_not_lengthen_the_run(wait_s, hit_rate):
    sent = []

    def turn(number, length, **rest):
        def prompt():
            sent.append(number)
            assert len(sent) < 1000
            return [1] * 100 + [2 + number] * (length - 100)

        return Call(prompt, length, 1, **rest)

    firsts = [turn(n, 200, followers=[turn(n, 300, think_s=wait_s)]) for n in range(500)]
    conversations = [Conversation(n, one, n) for n, one in enumerate(firsts)]
    traffic = Traffic(conversations, [*firsts, *(one.followers[0] for one in firsts)], None, 1)
    deployment = deploy(ModelConfig.of(checkpoint_named("llama-3.1-8b")), "h100", kv_tokens=4000)
    outcome = replica_load.play(deployment, traffic, 1, replica_load.Targets(9, 9, 0.9))
    assert outcome.hit_rate == pytest.approx(hit_rate, abs=0.01)


def test_new_conversations_go_past_a_replica_that_has_had_a_long_prompt():
    calls = [Call(list, 100 if number == 0 else 10, 1) for number in range(16)]
    conversations = [Conversation(number, one, number) for number, one in enumerate(calls)]
    first_share = islice(Traffic(conversations, calls, 16, 1).arrivals(2), 3)
    assert [at for at, _, _ in first_share] == [0, 11, 13]


@pytest.mark.parametrize("span_s", [None, 63])
def test_a_replica_gets_its_share_of_the_rate_and_whole_groups(span_s):
    calls = [Call(list, number, 1) for number in range(64)]
    conversations = [Conversation(number, one, number // 2) for number, one in enumerate(calls)]
    times, firsts, laps = zip(
        *islice(Traffic(conversations, calls, span_s, 8).arrivals(4), 6400), strict=True
    )
    assert list(times) == sorted(times)
    assert 6400 / times[-1] == pytest.approx(8 / 4, rel=0.01)
    assert (laps[63], laps[64]) == (0, 1)
    assert [one.prompt_tokens for one in firsts[:4]] == ([0, 1, 8, 9] if span_s else [0, 1, 2, 3])
