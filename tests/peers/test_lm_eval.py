"""lm-evaluation-harness scores our server as it scores the same weights under Transformers."""

import json

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.peers import peer_python, run_peer
from tests.support.servers import serving

pytestmark = pytest.mark.peers

CAPITALS = {
    "France": "Paris",
    "Peru": "Lima",
    "Malaysia": "Kuala Lumpur",
    "Iceland": "Reykjavík",
    "Mali": "Bamako",
}
KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "city",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
    },
}


def write_tasks(folder):
    rows = [
        {"country": country, "city": f" {city}", "choices": list(CAPITALS.values()), "label": label}
        for label, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "capitals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, kind in KINDS.items():
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}, "cache_dir": "cache"},
            "test_split": "test",
            "doc_to_text": "The capital of {{country}} is",
            "metric_list": [{"metric": "acc" if name == "choose" else "exact_match"}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | kind))


def test_local_completions_agrees_with_the_transformers_back_end(smollm2, tmp_path, record_property):
    python = peer_python("lm-eval", "torch==2.13.0", "lm-eval[api,hf]==0.4.13")
    write_tasks(tmp_path)

    def evaluate(model, arguments):
        options = ["--model", model, "--model_args", arguments, "--output_path", model, "--log_samples"]
        options += ["--device", "cpu"]
        run_peer(
            python, "-m", "lm_eval", *options, "--include_path", ".", "--tasks", "choose,write", cwd=tmp_path
        )
        chosen, written = (
            [json.loads(line) for line in next((tmp_path / model).rglob(f"samples_{name}_*")).open()]
            for name in KINDS
        )
        scores = [answer for sample in chosen for answer in sample["filtered_resps"]]
        return [float(score) for score, _ in scores], [
            [is_greedy for _, is_greedy in scores],
            [sample["acc"] for sample in chosen],
            [sample["filtered_resps"] for sample in written],
        ]

    with serving(smollm2) as url:
        scores, answers = evaluate("local-completions", f"model={SMOLLM2},base_url={url}/v1/completions")
    expected_scores, expected = evaluate("hf", f"pretrained={SMOLLM2},dtype=float32")
    record_property(
        "largest difference", max(abs(a - b) for a, b in zip(scores, expected_scores, strict=True))
    )
    assert len(scores) == 25
    assert scores == pytest.approx(expected_scores, abs=2e-3)
    assert answers == expected
