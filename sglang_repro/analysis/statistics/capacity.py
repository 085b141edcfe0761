"""The highest load that each system kept up within its target: from a search, or from a sweep of rates."""

import math
from collections.abc import Iterator
from itertools import takewhile
from statistics import median, median_low
from typing import NamedTuple

from sglang_repro.analysis.statistics.labels import differences, of_workload, run_settings, system_name
from sglang_repro.results.cells import Cell, grouped, simulation_error_of
from sglang_repro.results.migrations import steps_of
from sglang_repro.results.record import Metrics, RepeatRecord, Settings, Step, deciding

LIMITS = {"ttft": "first token", "tpot": "each later token"}
WHY_NOT_MORE = {
    "target": "missed the target",
    "failures": "programs FAILED",
    "client": "the client was the limit",
    "cut short": "cut short",
}
# A system that writes less than this share of another's tokens for the same calls has done other work.
LEAST_OUTPUT = 0.5


class Series(NamedTuple):
    """One system under one target: a search's cell, or a sweep's cells by rising rate."""

    cells: list[Cell]
    workload: str
    system: str

    @property
    def target(self) -> Settings:
        return dict(self.cells[0].config["target"])

    @property
    def rounds(self) -> list[list[Step]]:
        """Each one's steps by rising rate, up to the first cell that never ran."""
        cells = list(takewhile(lambda cell: cell.result.get("repeats"), self.cells))
        numbers = range(max((len(_counted(cell)) for cell in cells), default=0))
        rounds = ([step for one in cells for step in steps_of(_round(one, n), one.config)] for n in numbers)
        return [sorted(steps, key=lambda step: step["rate"]) for steps in rounds]


def all_series(cells: list[Cell]) -> list[Series]:
    aimed = [cell for cell in cells if cell.is_looped and not cell.result.get("is_companion")]
    found = []
    for first, *rest in grouped(aimed, lambda cell: cell.settings_but("rate", "out", "resume")).values():
        workload = " ".join([first.workload, *differences(first, of_workload(first, aimed), _load_settings)])
        rising = sorted([first, *rest], key=lambda cell: cell.config["rate"] or 0)
        found.append(Series(rising, workload, system_name(first, aimed)))
    return found


def capacity_rows(cells: list[Cell]) -> list[dict[str, str]]:
    """Rates are in programs a second."""
    everyone = all_series(cells)
    rows = []
    for series in everyone:
        row = {"Workload": series.workload, "System": series.system, "Target": _describe(series.target)}
        figures, notes = _figures(series, everyone)
        rows.append(row | figures | {"Notes": "; ".join(dict.fromkeys([*notes, *_labels(series)]))})
    columns = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
    return [{name: row.get(name, "") for name in columns} for row in rows]


def _figures(series: Series, everyone: list[Series]) -> tuple[dict[str, str], list[str]]:
    rounds, none = list(map(deciding, series.rounds)), {"Highest rate": "none"}
    notes = [f"not measured: {one.reason}"[:200] for one in series.cells if not one.result.get("repeats")]
    if not rounds:
        return none, notes
    steps = [step for one in rounds for step in one]
    if any(step["verdict"] == "unequal work" for step in steps) or _writes_less(series, everyone):
        return none, ["UNEQUAL WORK: its outputs are not as long as they should be", *notes]
    lows, missed = zip(*map(_bracket, rounds), strict=True)
    tops = list(map(_first_sure_miss, rounds))
    highest = "more" if None in tops else f"{max(filter(None, tops), default=0):g}"
    notes += ["cut short before it was sure"] * any(step["verdict"] == "cut short" for step in steps)
    if is_erratic := any(_highest_kept(one) > low for one, low in zip(rounds, lows, strict=True)):
        notes.append("ERRATIC: it kept a higher rate than one that it missed")
    if lowest := min(filter(None, missed), key=lambda step: step["rate"], default=None):
        notes.insert(0, _why(lowest))
    if not (rate := median_low(lows)):
        if is_erratic:
            return {"Highest rate": "not known", "Interval": f"0 to {highest}"}, notes
        if lowest and lowest["verdict"] == "backlog":
            most = max(step["programs_per_s"] or 0 for step in steps if step["verdict"] == "backlog")
            return {"Highest rate": f"about {float(f'{most:.2g}'):g} at most"}, notes
        if lowest and lowest["rate"] and lowest["verdict"] == "target":
            return {"Highest rate": f"below {lowest['rate']:g}"}, notes
        return none, notes
    is_open = any(step is None or step["verdict"] in ("client", "cut short") for step in missed)
    metrics = _metrics_at(series, rate, lows.index(rate))
    figures = {
        "Highest rate": f"{rate:g}" + " or more" * is_open,
        "Interval": f"{min(lows):g} to {highest}",
        "Latency, p95": ", ".join(_latencies(metrics)),
    }
    return figures | _costs(series, rate, metrics), notes


def _costs(series: Series, rate: float, metrics: Metrics) -> dict[str, str]:
    named = {
        "Goodput": metrics.get("goodput"),
        "Cost of 1M tokens": metrics.get("cost_per_million_tokens"),
        "Of 1M output tokens": metrics.get("cost_per_million_output_tokens"),
    }
    figures = {name: f"{value:.3g}" for name, value in named.items() if value is not None}
    if needed := series.target.get("rate"):
        config, copies = series.cells[0].config, math.ceil(needed / rate)
        figures["Replicas"] = f"{copies * config['system'].get('replicas', 1)} for {needed:g} a second"
        if price := config["price_per_hour"]:
            figures["Replicas"] += f", at {copies * price:g} an hour"
    return figures


def _bracket(steps: list[Step]) -> tuple[float, Step | None]:
    """The highest rate that was kept, as were all below it; and the step above."""
    steps = sorted(steps, key=lambda step: step["verdict"] == "cut short")  # That says nothing of its rate.
    kept = list(takewhile(lambda step: step["verdict"] == "ok", steps))
    return kept[-1]["rate"] if kept else 0, next(iter(steps[len(kept) :]), None)


def _highest_kept(steps: list[Step]) -> float:
    return max((step["rate"] for step in steps if step["verdict"] == "ok"), default=-1)


def _first_sure_miss(steps: list[Step]) -> float | None:
    """The lowest rate that the system missed, above all that it kept."""
    kept = _highest_kept(steps)
    above = next((one for one in steps if one["rate"] > kept and one["verdict"] != "cut short"), None)
    return above["rate"] if above and above["verdict"] != "client" else None


def _why(step: Step) -> str:
    load = f"at {step['rate']:g}" if step["rate"] else "one at a time"
    if step["verdict"] == "backlog":
        return f"{load}: fell behind, completing {step['programs_per_s']:.3g}"
    return f"{load}: {WHY_NOT_MORE[step['verdict']]}"


def _metrics_at(series: Series, rate: float, round_number: int) -> Metrics:
    cell = next(cell for cell in series.cells if cell.config["rate"] in (rate, None))
    return _round(cell, round_number)["metrics"]


def _round(cell: Cell, number: int) -> RepeatRecord:
    """A rate that ended early, as an overloaded server's does, must not cost the others their rounds."""
    return _counted(cell)[: number + 1][-1]


def _counted(cell: Cell) -> list[RepeatRecord]:
    return [repeat for repeat in cell.result["repeats"] if repeat["complete"]] or cell.result["repeats"]


def _writes_less(series: Series, everyone: list[Series]) -> bool:
    def tokens_a_call(one: Series) -> float | None:
        counts = (cell.result["counts"] for cell in one.cells if cell.is_measured)
        shares = [n["output_tokens"] / n["calls"] for n in counts if n["output_tokens"] and n.get("calls")]
        return median(shares) if shares and not one.cells[0].is_simulated else None

    others = [tokens_a_call(one) or 0 for one in everyone if one.workload == series.workload]
    return (tokens_a_call(series) or math.inf) < LEAST_OUTPUT * max(others)


def _latencies(metrics: Metrics) -> Iterator[str]:
    for name, spread in (("first token", metrics["ttft_s"]), ("token", metrics.get("tpot_s", {}))):
        if spread.get("p95") is not None:
            yield f"{name} {spread['p95']:.3g} s"
    yield f"program {metrics['latency_s']['p95']:.3g} s"


def _labels(series: Series) -> Iterator[str]:
    for cell in series.cells:
        if cell.is_simulated:
            yield f"SIMULATED on {cell.simulated_hardware}{simulation_error_of(cell.result)}"
        if cell.result.get("system", {}).get("cache") == "warm":
            yield "never flushed"
        if cell.is_measured and not cell.has_steps:
            yield "one pass through the workload, which is no steady state"
        if any(cell.tally("retried_calls")):
            yield "calls RETRIED"
        if any(cell.tally("lost_replicas")):
            yield "replicas LOST"


def _describe(target: Settings) -> str:
    limits = [f"{words} in {target[name]:g} s" for name, words in LIMITS.items() if target.get(name)]
    parts = [f"{target['share'] * 100:g}% get {' and '.join(limits)}"] if limits else []
    if target["seconds"]:
        parts.append("{metric} within {seconds:g} s".format(**target))
    return "; ".join(parts)


def _load_settings(config: Settings) -> Settings:
    """Without those that have columns of their own."""
    return {key: one for key, one in run_settings(config).items() if not key.startswith(("rate", "target."))}
