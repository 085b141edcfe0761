"""One repeat over time: its calls above, and below them the counters of each replica, or of a server."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sglang_repro.analysis.figures.style import OTHER_COLOURS, PHASE_COLOURS, new_figure, plain, styled
from sglang_repro.results.cells import Cell

MOST_BINS, LEAST_BINS, STEPS_A_BIN, INCHES = 300, 30, 8, 7.0
# A bin shows the worst of its gauges, and the sum of what was counted in it.
PANELS = {
    "waiting": ("Waiting", "max"),
    "running": ("Running", "max"),
    "free_tokens": ("Free KV,\ntokens", "min"),
    "kv_usage": ("Share of\nKV used", "max"),
    "evicted_tokens": ("Evicted\ntokens/s", "sum"),
    "prefill_tokens": ("Prefill\ntokens/s", "sum"),
    "received_tokens": ("Received\ntokens/s", "sum"),
    "decode_tokens": ("Decode\ntokens/s", "sum"),
    "preemptions": ("Preemptions\nso far", "max"),
    "prompt_tokens": ("Prompt tokens\nso far", "max"),
    "cached_tokens": ("Cached tokens\nso far", "max"),
}


@styled
def draw_timeline(cell: Cell, repeat: int) -> Figure | None:
    """None unless the cell was profiled."""
    if not (file := cell.path / "profile.json").exists():
        return None
    try:
        events = [one for one in json.loads(file.read_bytes())["traceEvents"] if one["pid"] == repeat + 1]
        calls, counters = pd.DataFrame(_call_slices(events)), _counters(events)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged ({type(error).__name__}: {error})") from None
    if calls.empty:
        return None
    panels = [name for name in PANELS if name in counters and counters[name].notna().any()]
    figure = new_figure(2.9 + 0.62 * len(panels), INCHES)
    top, *rest = figure.subplots(
        1 + len(panels), sharex=True, squeeze=False, height_ratios=[4] + [1] * len(panels)
    )[:, 0]
    _draw_calls(top, calls)
    for axes, name in zip(rest, panels, strict=True):
        _draw_counter(axes, counters, name, max(calls["end"].max(), 1e-6))
    figure.axes[-1].set_xlabel("Simulated seconds" if cell.is_simulated else "Seconds")
    keys = [key for axes in figure.axes[:2] for key in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=keys, loc="outside lower center", ncols=7)
    return figure


def _call_slices(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A call's phases follow it in the file."""
    call: dict[str, Any] = {}
    for one in events:
        if one["name"] in PHASE_COLOURS and one["ph"] == "X":
            start = one["ts"] / 1e6
            if one["name"] == "call":
                call = {"replica": one["args"]["replica"] or 0, "arrival": start, "track": one["tid"]}
            yield {**call, "phase": one["name"], "start": start, "end": start + one["dur"] / 1e6}


def _counters(events: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {"source": one["name"], "at": one["ts"] / 1e6, **one["args"]} for one in events if one["ph"] == "C"
    )


def _draw_calls(axes: Axes, slices: pd.DataFrame) -> None:
    rows = slices.groupby(["replica", "arrival", "track"]).ngroup()
    thickness = float(np.clip(120 / (rows.max() + 1), 0.4, 6))
    has_phases = (slices["phase"] != "call").any()
    for phase, colour in PHASE_COLOURS.items():
        if len(own := slices[slices["phase"] == phase]) and not (phase == "call" and has_phases):
            axes.hlines(rows[own.index], own["start"], own["end"], colour, label=phase, linewidth=thickness)
    middles = rows.groupby(slices["replica"]).mean()
    axes.set_yticks(middles, list(map(str, middles.index)) if len(middles) > 1 else [""])
    axes.set_ylabel("Calls, by replica and arrival" if len(middles) > 1 else "Calls, by arrival")
    axes.invert_yaxis()


def _draw_counter(axes: Axes, counters: pd.DataFrame, name: str, duration_s: float) -> None:
    (title, how), steps = PANELS[name], len(counters) / counters["source"].nunique()
    bin_s = duration_s / np.clip(steps / STEPS_A_BIN, LEAST_BINS, MOST_BINS)
    for number, (source, own) in enumerate(counters.groupby("source", sort=False)):
        bins = own[name].groupby((own["at"] // bin_s).astype(int)).agg(how)
        bins = bins.reindex(range(bins.index.max() + 1))
        values = bins.fillna(0) / bin_s if how == "sum" else bins.ffill()
        colour = OTHER_COLOURS[number % len(OTHER_COLOURS)]
        axes.step(bins.index * bin_s, values, where="post", color=colour, linewidth=0.6, label=plain(source))
    axes.set(ylabel=title, ylim=(0, None))
