"""`+experiment=fidelity`: fits the engines' overheads to real servers, and reports the errors."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.progress import track
from scipy.optimize import least_squares

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.simulation.accuracy import Accuracy, Kind
from sglang_repro.runtime.simulation.cost import Overheads
from sglang_repro.runtime.simulation.deployment import deploy
from sglang_repro.runtime.simulation.fidelity_runs import ClosedLoop, closed_loop

ENGINES = {"sglang": "sglang_upstream", "vllm": "vllm"}
SERVER = ("model", "hardware", "engine", "weights", "tp", "ep")
LOAD = ("input_tokens", "output_tokens", "concurrency")
FIGURES = ("e2e", "tpot", "ttft")
# In the fit. Two runs of one server differ far more in the first token than in the others.
IMPORTANCE = np.array([1, 1, 0.3])
# A fit stays near these where the rows say little.
USUAL = Overheads(
    step_us=300, sequence_us=20, layer_us=10, launch_us=400, request_us=10_000, prompt_token_us=3
)
HEADING = """# The simulator against real servers

SIMULATED against MEASURED: serving.csv, from NVIDIA's aiconfigurator and SemiAnalysis's InferenceX
(Apache-2.0). Errors are medians, and then 90th percentiles, with each model and card weighing the same.
Each model is predicted with overheads fitted to the other models. points.csv has every run.
"""


def publish(out: Path, data_dir: str | None) -> None:
    if data_dir is None or not (folder := Path(data_dir) / "gpu").joinpath("serving.csv").is_file():
        raise ValueError("+experiment=fidelity needs data.dir, with gpu/serving.csv in it")
    write_report(simulate_servers(folder), out / "fidelity")


def simulate_servers(folder: Path) -> pd.DataFrame:
    """serving.csv, with each row's `run` and `architecture`. What a setup does not record is the default."""
    rows = pd.read_csv(folder / "serving.csv").merge(
        pd.read_csv(folder / "setups.csv"), on="setup", how="left"
    )
    rows["engine"] = rows.engine.map(ENGINES)
    config_of = cache(lambda model: ModelConfig.of(Checkpoint(str(folder / "configs" / model))))

    def simulate(row: Any) -> tuple[ClosedLoop, str]:
        recorded = {
            "step_tokens": None if pd.isna(row.chunk_tokens) else int(row.chunk_tokens),
            "max_running": int(row.max_running) if str(row.max_running).isdigit() else None,
            "mem_fraction_static": None if pd.isna(row.memory_share) else row.memory_share,
            "quantization": "none" if row.weights == "bfloat16" else row.weights,
            "kv_dtype": "fp8" if row.kv_dtype == "fp8" else "auto",
        }
        config = config_of(row.model)
        own = deploy(config, row.hardware, engine=row.engine, tp=row.tp, ep=row.ep, cache="none", **recorded)
        run = closed_loop(own, row.concurrency, row.input_tokens, row.output_tokens, row.length_spread)
        return run, Kind.of(config, own.options, row.hardware, row.weights).architecture

    rows["run"], rows["architecture"] = zip(
        *map(simulate, track(list(rows.itertuples()), "Simulating")), strict=True
    )
    return rows


def write_report(rows: pd.DataFrame, out: Path) -> None:
    rows = rows.assign(weight=1 / rows.groupby(["model", "hardware"]).model.transform("size"))
    shipped, left_out = ([f"{figure}_{how}_s" for figure in FIGURES] for how in ("simulated", "left_out"))
    rows[shipped], fitted = _predicted(rows, None), {}
    for engine, own in rows.groupby("engine"):
        fitted[engine] = fit_overheads(own)
        for model, held in own.groupby("model"):
            rows.loc[held.index, left_out] = _predicted(held, fit_overheads(own[own.model != model]))
    rows[list(FIGURES)] = np.abs(rows[left_out].to_numpy() / _measured(rows) - 1)

    out.mkdir(parents=True)
    measured = [f"{figure}_s" for figure in FIGURES]
    points = rows[[*SERVER, *LOAD, *measured, *shipped, *left_out]]
    points.to_csv(out / "points.csv", index=False, float_format="%.4g")
    _errors_by(rows, *Kind._fields).to_csv(out / "accuracy.csv", index=False, float_format="%.3f")
    groupings = ["runs", "overheads"], ["hardware"], ["engine"], ["model", "hardware", "engine"]
    tables = [_errors_by(rows.assign(runs="all", overheads="left out"), *keys) for keys in groupings]
    rows[list(FIGURES)] = np.abs(rows[shipped].to_numpy() / _measured(rows) - 1)
    tables.append(_errors_by(rows.assign(runs="all", overheads="as shipped"), *groupings[0]))
    overheads = pd.DataFrame([{"fitted to all": engine, **one._asdict()} for engine, one in fitted.items()])
    parts = [HEADING, *(_markdown(table, ".0%") for table in tables), _markdown(overheads, ".1f")]
    (out / "comparison.md").write_text(text := "\n".join(parts))
    print(f"{text}\nResults: {out}")


def fit_overheads(rows: pd.DataFrame) -> Overheads:
    """Large errors count less, since some runs had flags that nobody recorded."""
    measured, weights = _measured(rows), np.outer(rows.weight, IMPORTANCE)

    def misses(logs: Any) -> Any:
        errors = np.log(_predicted(rows, Overheads(*np.exp(logs))) / measured)
        softened = np.sign(errors) * np.sqrt(weights * np.log1p((errors / 0.15) ** 2))
        return np.append(softened, 0.1 * (logs - np.log(USUAL)))

    return Overheads(*np.exp(least_squares(misses, np.log(USUAL), ftol=1e-4).x))


def _measured(rows: pd.DataFrame) -> Any:
    return rows[[f"{figure}_s" for figure in FIGURES]].to_numpy()


def _predicted(rows: pd.DataFrame, overheads: Overheads | None) -> Any:
    ttft, tpot = np.reshape([run.under(overheads) if overheads else run.times for run in rows.run], (-1, 2)).T
    return np.column_stack([ttft + (rows.output_tokens - 1) * tpot, tpot, ttft])


def _errors_by(rows: pd.DataFrame, *keys: str) -> pd.DataFrame:
    def errors(own: pd.DataFrame) -> Accuracy:
        quantiles = np.quantile(own[list(FIGURES)], [0.5, 0.9], 0, method="inverted_cdf", weights=own.weight)
        return Accuracy(len(own), *quantiles.flat)

    table = [(*names, *errors(own)) for names, own in rows.groupby(list(keys))]
    return pd.DataFrame(table, columns=[*keys, *Accuracy._fields])


def _markdown(table: pd.DataFrame, form: str) -> str:
    cells = table.map(lambda value: format(value, form if isinstance(value, float) else ""))
    return "".join(
        f"| {' | '.join(row)} |\n" for row in [list(table), ["---"] * table.shape[1], *cells.values]
    )
