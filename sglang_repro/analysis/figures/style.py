"""How every figure looks: a column's width, fonts that a publisher accepts, and a colour for each system."""

import zlib
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from sglang_repro.analysis.markup.markdown import printable

COLUMN_INCHES = 3.4
SETTINGS: Any = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "legend.fontsize": 6.5,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.4,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "ps.fonttype": 42,
}
# From Okabe and Ito's palette and Paul Tol's muted one, which colour-blind readers can tell apart.
COLOURS = {
    "sglang": "#0072B2",
    "simulated": "#0072B2",
    "sglang_plain": "#56B4E9",
    "vllm": "#D55E00",
    "vllm_paper": "#E69F00",
    "llama_cpp": "#009E73",
    "openvino": "#CC79A7",
    "guidance": "#999933",
    "guidance_paper": "#F0E442",
    "lmql": "#555555",
    "transformers": "#882255",
    "sglang_upstream": "#332288",
}
OTHER_COLOURS = ("#44AA99", "#CC6677", "#DDCC77", "#AA4499", "#117733", "#997700", "#661100", "#999999")
PHASE_COLOURS = {
    "call": "#BBBBBB",
    "decode": "#BBBBBB",
    "queue": "#E69F00",
    "prefill": "#0072B2",
    "transfer": "#009E73",
    "preempted": "#D55E00",
}
MARKERS = "os^vDP*X"
PAPERS_MARK: dict[str, Any] = {"marker": "d", "color": "black", "markerfacecolor": "white", "linestyle": ""}


# Matplotlib's settings are global, so they are changed only while one of our figures is drawn.
styled = matplotlib.rc_context(SETTINGS)


class PrintFigure(Figure):
    @styled  # Fonts are embedded now, which may be long after it was drawn.
    def savefig(self, *arguments: Any, **settings: Any) -> None:
        super().savefig(*arguments, **settings)


def new_figure(height: float = 2.4, width: float = COLUMN_INCHES) -> Figure:
    return PrintFigure((width, height), dpi=150, layout="constrained")


def colours(names: Iterable[str]) -> dict[str, str]:
    """A system has a fixed colour. Any other name gets one from its hash, or the next that is free."""
    names = list(names)
    chosen = {name: COLOURS[name] for name in names if name in COLOURS}
    for name in sorted(set(names) - chosen.keys()):
        at = zlib.crc32(printable(name).encode()) % len(OTHER_COLOURS)
        wished = [*OTHER_COLOURS[at:], *OTHER_COLOURS[:at]]
        chosen[name] = next((colour for colour in wished if colour not in chosen.values()), wished[0])
    return chosen


def plain(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as a formula, and keep `_x` out of a legend."""
    return " " * text.startswith("_") + printable(text).replace("$", r"\$")
