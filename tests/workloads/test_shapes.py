"""Every workload on a tiny random model, on its sample and on real data."""

import json
import os
import shutil
from functools import cache
from unittest import mock

import pytest
from hydra import compose, initialize_config_module

import sglang_repro as sgl
import sglang_repro.run  # registers the schema
from sglang_repro.harness.config import factory
from sglang_repro.harness.data import files
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.load.driver import run_repeat
from sglang_repro.harness.measure.metrics import measure
from sglang_repro.workloads import self_consistency, tree_of_thought
from tests.support.checkpoints import SMOLLM2
from tests.support.vision import noise, write_video

# The calls of one program, and the programs at the paper's scale.
SHAPES = {
    "react": (range(1, 8), 100),
    "generative_agents": ([1], 1000),
    "tree_of_thought": ([30], 32),
    "skeleton_of_thought": ([10], 50),
    "llm_judge": ([7], 25),
    "json_decode": ([5], 18),
    "json_object": ([1], 50),
    "multi_turn_short": ([4], 20),
    "multi_turn_long": ([4], 20),
    "rag": ([1], 150),
    "llava_image": ([1], 60),
    "llava_video": ([1], 24),
    "self_consistency": ([8], 32),
    "sharegpt": ([1], 100),
    "api_extraction": ([3], 64),
    "proofread": ([1], 64),
}
SMALL = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@cache
def config_of(*overrides):
    with initialize_config_module("sglang_repro.configs", version_base="1.3"):
        return compose("run", list(overrides))


def build(name, data, *overrides):
    return factory(config_of(f"workload={name}", *overrides).workload)(data)


@pytest.fixture(scope="module")
def engines(tiny_vision_model):
    shape = SMALL | {"num_attention_heads": 2, "max_position_embeddings": 8192}
    with (
        sgl.Engine(SMOLLM2, random_weights=True, shape=shape, kv_tokens=50_000) as text,
        sgl.Engine(tiny_vision_model) as vision,
    ):
        yield text, vision


@pytest.fixture(params=["sample", "local"])
def data(request):
    if request.param == "local":
        return DataSource(str(request.getfixturevalue("data_dir")))
    return DataSource(None, is_sample=True)


@pytest.mark.parametrize("name", SHAPES)
def test_it_runs_in_its_shape_near_the_optimum(name, data, engines, monkeypatch):
    for module in (tree_of_thought, self_consistency):  # Their many branches would take seconds to write.
        monkeypatch.setitem(module.LENGTHS, "small", 12)
    workload = build(name, data, "workload.size=2")
    repeat = run_repeat(workload.tasks, engines[name.startswith("llava")], 64, name)
    assert [outcome.error for outcome in repeat.outcomes] == [None, None]
    assert all(len(outcome.calls) in SHAPES[name][0] for outcome in repeat.outcomes)
    metrics = measure(repeat, workload.is_correct, None)["metrics"]
    assert 0.98 * metrics["optimal_hit_rate"] <= metrics["hit_rate"] <= metrics["optimal_hit_rate"]
    assert build(name, data, "workload.size=2").fingerprint() == workload.fingerprint()


@pytest.mark.parametrize("name", SHAPES)
def test_real_data_gives_the_papers_size(name, data_dir):
    assert len(build(name, DataSource(str(data_dir)), "scale=paper").tasks) == SHAPES[name][1]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("tree_of_thought", {"answer": ["7", "18 dollars", "18."]}, {"answer": ["7", "7", "18"]}),
        ("self_consistency", {"path": ["3+4\nResult: 18\nProblem: 2"]}, {"path": ["18, with no result"]}),
    ],
)
def test_votes(name, right, wrong, data_dir):
    workload = build(name, DataSource(str(data_dir)))
    assert [workload.is_correct(workload.tasks[0], variables) for variables in (right, wrong)] == [
        True,
        False,
    ]


def test_an_object_that_is_no_json_is_a_wrong_answer():
    workload = build("json_object", DataSource(None, is_sample=True))
    task = workload.tasks[0]
    assert workload.is_correct(task, {"person": json.dumps({"birth_year": int(task.answer), "field": ""})})
    assert not workload.is_correct(task, {"person": "A painter."})


def test_retrieval_keeps_jax_off_the_gpu():
    with mock.patch.dict(os.environ):
        os.environ.pop("JAX_PLATFORMS", None)
        build("rag", DataSource(None, is_sample=True))
        assert os.environ["JAX_PLATFORMS"] == "cpu"


def test_rag_retrieves_the_evidence_and_scores_the_answer_line(data_dir):
    workload = build("rag", DataSource(str(data_dir)), "workload.size=40")
    assert sum(task.answer in task.arguments["question"] for task in workload.tasks) > 20
    task = workload.tasks[0]
    assert workload.is_correct(task, {"reply": f" So.\nAnswer: {task.answer.upper()}.\n\nSource: x"})
    assert not workload.is_correct(task, {"reply": f" {task.answer}.\nAnswer: other"})


def test_a_users_own_files_take_the_place_of_stand_ins(tmp_path, monkeypatch):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\ufeff" + text.replace("\n", "\r\n"), encoding="utf-8")

    turns = [{"from": "human", "value": "Tell me about the ré note."}, {"from": "gpt", "value": "x" * 80}]
    write("sharegpt/mine.json", json.dumps([{"conversations": turns}] * 500, indent=1, ensure_ascii=False))
    monkeypatch.setattr(files, "LEADING_BYTES", 5000)
    write("generative_agents/calls.jsonl", '{"prompt": "Rate it:", "max_tokens": 2}\n\n')
    write("json_decode/pages.jsonl", '{"document": "A city."}\n')
    write("llava_bench/questions.jsonl", '{"image": "1.jpg", "text": "What?"}\n')
    (tmp_path / "llava_bench" / "images").mkdir()
    noise(0).save(tmp_path / "llava_bench" / "images" / "1.jpg")
    write("videos/README.md", "Mine.")
    write_video(tmp_path / "videos" / "clip.mp4", range(30))

    found = {}
    for name in ("sharegpt", "generative_agents", "json_decode", "llava_image", "llava_video"):
        workload = build(name, DataSource(str(tmp_path)))
        assert workload.stand_in is None
        found |= workload.tasks[0].arguments if name != "sharegpt" else {"chat": workload.tasks[0].arguments}
    assert found["chat"] == {"prompt": "Tell me about the ré note.", "length": 20}
    assert (found["max_tokens"], found["page"], len(found["video"].frames)) == (2, "A city.", 3)


@pytest.mark.parametrize(
    ("name", "file", "line", "cause"),
    [
        ("react", "react/hotpotqa_100.jsonl", '{"q": [{"thought": "t"}]}', "line 101: each step"),
        ("tree_of_thought", "gsm8k/test.jsonl", '{"question": "q", "answer": "4"}', "line 1320: .*####"),
        ("llm_judge", "llm_judge/articles.jsonl", "7", "line 26: expected"),
        ("generative_agents", "generative_agents/agent_history_init_n25.csv", "\nAlone", "2 columns"),
    ],
)
def test_a_bad_row_is_named(name, file, line, cause, data_dir, tmp_path):
    folder = file.partition("/")[0]
    shutil.copytree(data_dir / folder, tmp_path / folder, copy_function=shutil.copyfile)
    with (tmp_path / file).open("a") as opened:
        opened.write(line)
    with pytest.raises(ValueError, match=f"{file}.*{cause}"):
        build(name, DataSource(str(tmp_path)))


def test_vision_workloads_default_to_the_vision_model_with_one_tile():
    default, chosen = (config_of("workload=llava_image", *more) for more in ([], ["model=llava-1.5-7b"]))
    assert (default.system.model_path, default.system.split_images) == (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        False,
    )
    assert "llava-1.5" in chosen.system.model_path
