"""The `run` command, as a user meets it."""

import itertools
import os
import signal
from functools import partial
from importlib import resources
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from hydra.utils import get_object
from omegaconf import OmegaConf

import sglang_repro.run  # noqa: F401  (registers the schema)
from sglang_repro.inputs.checkpoint import Checkpoint
from tests.support.checkpoints import SMOLLM2
from tests.support.commands import call, read_result, run
from tests.support.data import write_data
from tests.support.servers import serving
from tests.support.settings_table import settings_table


@pytest.fixture
def tiny(tiny_model, tmp_path):
    return [f"model.path={tiny_model}", f"data.dir={write_data(tmp_path / 'data', questions=200)}", "out=out"]


def test_the_command_runs_real_weights_on_the_sample_and_says_so(tmp_path, shared_smollm2):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "cache")}
    model = f"model.path={Checkpoint(SMOLLM2).folder}"
    done = run("workload=mmlu", "system=sglang", model, "repeats=1", "workload.size=2", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    result, programs = read_result(folder)
    assert "synthetic sample" in done.stdout
    assert "synthetic sample" in result["warnings"][0]
    assert (result["workload"]["data_source"], result["metrics"]["accuracy"]) == ("sample", None)
    assert result["system"]["kernels"] == shared_smollm2.info().kernels
    assert result["metrics"]["peak_rss_mb"] < 2500
    assert result["repeats"][0]["metrics"]["roofline"]["operations_per_s"] > 0
    assert len(programs) == 2


def test_a_result_has_every_fixed_field_and_each_repeat_starts_cold(tiny, tmp_path):
    done = call("run", *tiny, "workload.size=10", "system.label=mine", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "calls.jsonl",
        "programs.jsonl",
        "result.json",
    ]
    result, programs = read_result(tmp_path / "out")
    assert (result["format"], result["status"], result["system"]["label"]) == (1, "ok", "mine")
    fixed = {
        "workload": "name size data_source fingerprint",
        "system": "name version dtype kernels",
        "environment": "commit hardware packages",
        "metrics": "programs_per_s output_tokens_per_s hit_rate optimal_hit_rate accuracy peak_rss_mb "
        "latency_s ttft_s tpot_s",
        "counts": "programs failed calls prompt_tokens cached_tokens output_tokens forward_passes "
        "jumped_tokens evicted_tokens preemptions calls_per_replica",
    }
    for section, names in fixed.items():
        assert set(names.split()) <= set(result[section])
    assert result["metrics"]["hit_rate"] == result["metrics"]["optimal_hit_rate"] > 0.5
    counts = [repeat["counts"] for repeat in result["repeats"]]
    assert [c["prompt_tokens"] - c["cached_tokens"] for c in counts] == [counts[0]["computed_tokens"]] * 3
    assert [line["repeat"] for line in programs] == [0] * 10 + [1] * 10 + [2] * 10
    assert all(list(line["variables"]) == ["answer"] and line["error"] is None for line in programs)
    assert all(word in done.stdout for word in ("programs/s", "Latency", "optimum", "Accuracy"))

    before = (tmp_path / "out" / "result.json").read_bytes()
    for again in (call("run", *tiny, cwd=tmp_path), call("run", "-m", *tiny, cwd=tmp_path)):
        assert again.returncode == 1
        assert "never overwritten" in again.stderr
    assert (tmp_path / "out" / "result.json").read_bytes() == before


def test_a_sweep_of_caches_in_latency_mode_gives_the_same_answers(tiny, tmp_path):
    sweep = ["-m", "workload=hellaswag", "system.cache=radix,table,none", "mode=latency", "repeats=1"]
    done = call("run", *sweep, *tiny, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    cells = [read_result(tmp_path / "out" / f"{number}_hellaswag_sglang") for number in range(3)]
    radix, table, none = (result["metrics"]["hit_rate"] for result, _ in cells)
    assert radix > table > none == 0
    assert len({tuple(line["variables"]["answer"] for line in programs) for _, programs in cells}) == 1
    for earlier, later in itertools.pairwise(cells[0][1]):
        assert earlier["start_s"] + earlier["latency_s"] <= later["start_s"]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("colour=red", "unknown override 'colour'"),
        ("system.cash=none", "unknown override 'system.cash'"),
        ("workload=mmmlu", "choose api_extraction, custom, dspy_rag"),
        ("repeats", "key=value"),
        ("data.dir=~/data", "cannot read data.dir=~/data"),
        ("repeats=many", "repeats"),
        ("repeats=-1", "repeats must be at least 1"),
        ("mode=arrivals", "rate=PROGRAMS_PER_SECOND"),
        ("mode=fast", "mode=fast"),
        ("workload.size=-3", "workload.size must be at least 1"),
        ("data.dir=nowhere", "data.dir=nowhere is not a folder"),
        ("system.kv_tokens=-5", "kv_tokens must be at least 1"),
        ("model.path=nobody/no-such-model", "nobody/no-such-model"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing_behind(tiny, tmp_path, monkeypatch, override, cause):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    done = call("run", *tiny, override, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert done.returncode == 1
    assert not (tmp_path / "out").exists()


def test_prompts_longer_than_the_pool_fail_the_run_in_one_line(tiny, tmp_path):
    done = call("run", *tiny, "system.kv_tokens=50", "repeats=1", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert "too long for the KV pool (kv_tokens=50)" in line
    assert done.returncode == 1
    result, _ = read_result(tmp_path / "out")
    assert (result["status"], result["counts"]["failed"]) == ("failed", 32)


# A user's policy, from the current folder, signals its process when the run is part of the way through.
INTERRUPTER = """
import os, time

class Policy:
    signals = [{signal}]

    def priority(self, sequence, cached_tokens):
        if sequence.arrival > 40:
            if self.signals:
                os.kill(os.getpid(), self.signals.pop())
            time.sleep(0.2)
        return 0
"""


@pytest.mark.parametrize(
    ("stop", "command"),
    [
        (signal.SIGINT, partial(call, "run")),
        *(pytest.param(stop, run, marks=pytest.mark.slow) for stop in (signal.SIGINT, signal.SIGTERM)),
    ],
)
def test_an_interrupt_keeps_the_finished_programs(tiny, tmp_path, stop, command):
    (tmp_path / "interrupter.py").write_text(INTERRUPTER.format(signal=int(stop)))
    overrides = ["workload.size=400", "mode=latency", "system.schedule=interrupter.Policy"]
    assert command(*tiny, *overrides, cwd=tmp_path).returncode == 130
    result, programs = read_result(tmp_path / "out")
    assert result["status"] == "partial"
    assert 20 < len(programs) == result["counts"]["programs"] < 400
    assert all(line["error"] is None and "answer" in line["variables"] for line in programs)


def choices(group):
    files = (resources.files("sglang_repro.configs") / group).iterdir()
    return sorted(f"{group}={file.name.removesuffix('.yaml')}" for file in files)


@pytest.mark.parametrize(
    "chosen",  # The groups are independent, so one config tries a choice of each.
    [
        list(filter(None, one))
        for one in itertools.zip_longest(*map(choices, ["workload", "system", "model"]))
    ],
    ids=" ".join,
)
def test_every_config_composes_and_names_real_targets(chosen):
    with initialize_config_module("sglang_repro.configs", version_base="1.3"):
        required = ["out=x", "++system.base_url=x", "++workload.path=x"]
        required += ["system._target_=builtins.dict"] * ("system=custom" in chosen)
        config = OmegaConf.to_object(compose("run", [*chosen, *required]))
    config.check()
    assert callable(get_object(config.workload["_target_"]))
    assert callable(get_object(config.system["_target_"]))


def test_the_manual_has_every_setting_with_its_default():
    with initialize_config_module("sglang_repro.configs", version_base="1.3"):
        config = OmegaConf.to_object(compose("run", ["out=runs/DATE"]))
        groups = compose("run", return_hydra_config=True).hydra.runtime.choices
    shown = {name: f"`{groups[name]}`" for name in ("workload", "system", "model")}
    *header, rows = settings_table(config, shown).split("\n", 2)
    for page, is_about_capacity in (("harness.md", False), ("capacity.md", True)):
        own = [
            row
            for row in rows.splitlines()
            if row.startswith(("| `target.", "| `steady.")) == is_about_capacity
        ]
        table = "\n".join([*header, *own, "\n"])
        assert table in (Path(__file__).parents[1] / "docs" / page).read_text(), f"{page} needs:\n{table}"


def test_a_running_server_is_measured_warm_and_its_key_is_not_stored(tiny_engine, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "very-secret")
    with serving(tiny_engine, api_key="very-secret") as url:
        overrides = [
            "workload=api_extraction",
            "data.sample=true",
            "workload.size=3",
            "system=openai",
            f"system.base_url={url}/v1",
        ]
        done = call("run", *overrides, "repeats=2", "frontend.speculate=false", "out=out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result, _ = read_result(tmp_path / "out")
    assert (result["system"]["cache"], result["counts"]["calls"]) == ("warm", 9)
    assert result["counts"]["forward_passes"] is result["metrics"]["optimal_hit_rate"] is None
    assert result["metrics"]["ttft_s"]["mean"] > 0
    assert "very-secret" not in (tmp_path / "out" / "result.json").read_text()
