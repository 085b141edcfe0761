"""Fits a card's constants to timings of its operators."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from scipy.optimize import least_squares

from sglang_repro.inputs.mixers import pairs_within
from sglang_repro.runtime.simulation import operators
from sglang_repro.runtime.simulation.cards import CARDS, FOLDER, PRECISIONS, card_of
from sglang_repro.runtime.simulation.operators import Curve, Work

Tables = Mapping[str, pd.DataFrame]
"""One card's timings, by the names of the files in data/gpu/operators, and with their columns."""

FEWEST_ROWS = 8
# A fit starts from these, and stays near one that its rows say nothing of.
USUAL = Curve(launch_us=5, compute_share=0.7, bandwidth_share=0.85, depth_bytes=1, shuffle_bytes=1)
# DeepSeek's sizes, at which latent attention was timed: a key, a value, and the latent with its rotated part.
KEY, VALUE, LATENT, ROTATED = 192, 128, 512, 64
# The last kernel that a card has for a precision is the one that engines take there.
EXPERT_KERNELS = {"w4a16_mxfp4": "mxfp4", "w4a8_mxfp4_mxfp8": "mxfp4"}


def fit_card(sheet: Mapping[str, Any], tables: Tables) -> str:
    """The text of a card's file. `sheet` is all of it but the operators. Any table may be missing."""
    sheet = {key: value for key, value in sheet.items() if key != "operators"}
    card, timed = card_of("", sheet), defaultdict(list)
    for key, work, time_us in _timings(tables):
        timed[key].append((*work, time_us * 1e-6))
    lines = [yaml.safe_dump(sheet, sort_keys=False) + "operators:"]
    for key, rows in sorted(timed.items()):
        if len(rows) >= FEWEST_ROWS:
            curve, errors = _fit(np.array(rows, float), *card.ceilings(*key.split(".")))
            constants = ", ".join(f"{name}: {value:.3g}" for name, value in curve._asdict().items())
            quality = f"median error {np.median(errors):.0%}, p90 {np.quantile(errors, 0.9):.0%}"
            lines += [f"  # {len(errors)} timings: {quality}", f"  {key}: {{{constants}}}"]
    return "\n".join(lines) + "\n"


def _fit(rows: Any, operations_per_s: float, bytes_per_s: float) -> tuple[Curve, Any]:
    """A timing that beats the memory read from the L2 cache, which a whole model never does."""
    *work, seconds = rows[rows[:, 1] / bytes_per_s < rows[:, -1]].T

    def misses(logs: Any) -> Any:
        return np.log(Curve(*np.exp(logs)).seconds(Work(*work), operations_per_s, bytes_per_s) / seconds)

    usual, most = np.log(USUAL), np.log([1e3, 2, 1, 1e7, 1e4])
    fits = (
        least_squares(
            lambda logs: np.append(misses(logs), 0.01 * (logs - usual)),
            np.log(USUAL._replace(depth_bytes=depth_bytes)),
            bounds=(-np.inf, most),
            loss="soft_l1",
            f_scale=0.1,
        )
        for depth_bytes in (1, 300, 1e5)  # A ceiling that binds nowhere has no slope to follow.
    )
    best = min(fits, key=lambda fit: fit.cost).x
    return Curve(*np.exp(best)), np.abs(np.expm1(misses(best)))


def _timings(tables: Tables) -> Iterator[tuple[str, Work, float]]:
    def rows(name: str) -> list[Any]:
        return list(tables[name].itertuples()) if name in tables else []

    for row in rows("gemm"):
        work = operators.product(row.m, row.n, row.k, PRECISIONS[row.dtype].bytes)
        yield f"product.{row.dtype}", work, row.time_us
    for name in "decode_attention", "prefill_attention", "decode_mla", "prefill_mla":
        for row in _quickest_kernel(tables[name]).itertuples() if name in tables else ():
            yield _attention(name, row)
    kernels = {EXPERT_KERNELS.get(one, one): one for one in sorted({row.dtype for row in rows("moe")})}
    for row in rows("moe"):
        dtype = EXPERT_KERNELS.get(row.dtype, row.dtype)
        if row.routing != "balanced" and row.dtype == kernels[dtype]:
            each = 3 * row.hidden * row.intermediate / (row.tp * row.ep)
            picks, weight_bytes = row.tokens * row.top_k, PRECISIONS[dtype].bytes
            work = operators.experts(picks, row.experts, row.top_k, row.hidden, each, weight_bytes)
            yield f"{'experts' if row.ep == 1 else 'spread_experts'}.{dtype}", work, row.time_us
    if "gdn" in tables:
        shape = ["phase", "k_heads", "v_heads", "head_dim", "batch", "tokens"]
        layers = tables["gdn"].groupby(shape).time_us.agg(["sum", "size"]).query("size == 2")["sum"]
        for (phase, keys, values, size, batch, tokens), time_us in layers.items():
            work = operators.recurrence(
                batch, batch * tokens, tokens, values * size**2, (2 * keys + values) * size
            )
            yield f"{phase}_recurrence.bfloat16", work, time_us
    for row in [row for row in rows("allreduce") if row.kernel == "sglang_graph"] or rows("allreduce"):
        yield f"all_reduce.{row.gpus}", operators.all_reduce(row.bytes), row.time_us


def _quickest_kernel(table: pd.DataFrame) -> pd.DataFrame:
    """No engine would take a kernel that reads fp8 far more slowly than 16 bits, so it is left out."""
    shape = [name for name in table if name not in ("kernel", "time_us")]
    table = table.groupby(shape, as_index=False).time_us.min()
    means = table.groupby("kv_dtype").time_us.mean() if "kv_dtype" in table else {}
    is_broken = means.get("fp8", 0) > 2 * means.get("bfloat16", np.inf)
    return table[table.kv_dtype != "fp8"] if is_broken else table


def _attention(name: str, row: Any) -> tuple[str, Work, float]:
    dtype = getattr(row, "kv_dtype", None) or row.dtype
    is_decode, number_bytes = name.startswith("decode"), PRECISIONS[dtype].bytes
    if name.endswith("mla"):
        width, numbers = row.heads * (2 * LATENT + ROTATED if is_decode else KEY + VALUE), LATENT + ROTATED
    else:
        width, numbers = 2 * row.heads * row.head_dim, 2 * row.kv_heads * row.head_dim
    length = row.context if is_decode else row.tokens
    seen = min(length, getattr(row, "window", 0) or length)
    if is_decode:
        work = operators.decode_attention(row.batch, row.batch * seen, seen, width, numbers * number_bytes)
    else:
        rows, pairs = row.batch * length, row.batch * pairs_within(length, seen)
        work = operators.prefill_attention(rows, pairs, rows, seen, width, numbers * number_bytes)
    return f"{name}.{dtype}", work, row.time_us


def main() -> None:
    parser = argparse.ArgumentParser(description="Refit cards' files, in place.")
    parser.add_argument("timings", type=Path, help="a folder laid out like data/gpu/operators")
    parser.add_argument(
        "cards", type=Path, nargs="*", help="named as in the column `hardware`; default: ours"
    )
    arguments = parser.parse_args()
    if not (tables := {path.stem: pd.read_csv(path) for path in arguments.timings.glob("*.csv")}):
        parser.error(f"{arguments.timings} has no CSV files")
    for path in arguments.cards or [FOLDER / f"{name}.yaml" for name in CARDS]:
        own = {name: table[table.hardware == path.stem] for name, table in tables.items()}
        if timings := sum(map(len, own.values())):
            path.write_text(fit_card(yaml.safe_load(path.read_bytes()), own))
        print(f"{path}: {timings} timings")


if __name__ == "__main__":
    main()
