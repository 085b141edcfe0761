import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.simulation.accuracy import TABLE
from sglang_repro.runtime.simulation.deployment import deploy
from sglang_repro.runtime.simulation.fidelity import publish
from sglang_repro.runtime.simulation.fidelity_runs import closed_loop

PUBLISHED = Path(__file__).parents[3] / "results/fidelity"
SETUPS = "setup,chunk_tokens,max_running,memory_share\nplain,,,\n"


def write_model(folder, layers):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers}))
    return ModelConfig.of(Checkpoint(str(folder)))


def test_steps_timed_again_give_what_simulating_again_would(tmp_path):
    deployment = deploy(write_model(tmp_path / "model", 8), "h100", engine="vllm")
    run = closed_loop(deployment, 3, 300, 40, 0.2)
    deployment.cost.overheads = slower = deployment.overheads._replace(layer_us=100, request_us=30_000)
    again = closed_loop(replace(deployment, overheads=slower), 3, 300, 40, 0.2)
    assert all(again.times > 1.15 * run.times)
    ttft, tpot = run.under(slower)
    assert tpot == pytest.approx(again.times[1], rel=0.05)
    assert ttft == pytest.approx(again.times[0], abs=tpot)  # Requests now arrive elsewhere within a step.


def test_a_models_own_measurements_do_not_move_its_prediction(tmp_path):
    def points(name, tpot_of_deep):
        folder = tmp_path / name / "gpu"
        rows = []
        for model, layers, tpot in ("shallow", 4, 0.002), ("deep", 8, tpot_of_deep):
            write_model(folder / "configs" / model, layers)
            rows.append([model, tpot, 0.03, 0.03 + 9 * tpot])
        same = {"hardware": "h100", "engine": "vllm", "weights": "bfloat16", "kv_dtype": "", "tp": 1, "ep": 1}
        load = {
            "input_tokens": 50,
            "output_tokens": 10,
            "concurrency": 2,
            "length_spread": 0,
            "setup": "plain",
        }
        table = pd.DataFrame(rows, columns=["model", "tpot_s", "ttft_s", "e2e_s"]).assign(**same, **load)
        table.to_csv(folder / "serving.csv", index=False)
        (folder / "setups.csv").write_text(SETUPS)
        publish(tmp_path / name, str(tmp_path / name))
        return pd.read_csv(tmp_path / name / "fidelity/points.csv", index_col="model").tpot_left_out_s

    quick, slow = points("quick", 0.0025), points("slow", 0.003)
    assert quick["deep"] == slow["deep"]
    assert quick["shallow"] < slow["shallow"]


def test_results_quote_the_published_errors():
    assert TABLE.read_text() == (PUBLISHED / "accuracy.csv").read_text()


def test_the_published_predictions_are_todays(data_dir):
    points = pd.read_csv(PUBLISHED / "points.csv").query("model == 'Qwen3-32B' and concurrency <= 16")
    config = ModelConfig.of(Checkpoint(str(data_dir / "gpu/configs/Qwen3-32B")))
    for row in points.groupby("engine").head(1).itertuples():
        deployment = deploy(config, row.hardware, engine=row.engine, tp=row.tp, cache="none")
        run = closed_loop(deployment, row.concurrency, row.input_tokens, row.output_tokens, 0)
        assert run.times == pytest.approx([row.ttft_simulated_s, row.tpot_simulated_s], rel=0.01)
