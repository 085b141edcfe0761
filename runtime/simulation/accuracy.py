"""How far the simulator was from real servers, on cases like a given one."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from sglang_repro.inputs.layer_cache import WindowCache
from sglang_repro.inputs.mixers import LatentAttention, Recurrence
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.options import EngineOptions

TABLE = Path(__file__).with_name("accuracy.csv")
"""A copy of what `+experiment=fidelity` writes."""
RANKS_IN_A_NODE = 8
UNTIMED_WEIGHTS = ("float32", "int8", "int4")


class Kind(NamedTuple):
    engine: str
    architecture: str
    hardware: str

    @classmethod
    def of(cls, config: ModelConfig, options: EngineOptions, hardware: str, weights: str) -> Self:
        mixers = set(map(type, config.mixers))
        if LatentAttention in mixers:
            architecture = "sparse-attention" if config.setting("index_topk") else "latent-attention"
        elif Recurrence in mixers or config.experts:
            architecture = "hybrid" if Recurrence in mixers else "expert"
        else:
            architecture = "windowed" if WindowCache in map(type, config.caches) else "dense"
        unusual = ["multi-node"] * (options.tp > RANKS_IN_A_NODE) + [weights] * (weights in UNTIMED_WEIGHTS)
        return cls(options.engine, " ".join([*unusual, architecture]), hardware)


class Accuracy(NamedTuple):
    """Relative errors at a fixed concurrency, with the model left out of the fit: medians, then p90s."""

    cases: int
    e2e: float
    tpot: float
    ttft: float
    e2e_p90: float
    tpot_p90: float
    ttft_p90: float


@cache
def _checked() -> dict[Kind, Accuracy]:
    _, *rows = csv.reader(TABLE.read_text().splitlines())
    return {Kind(*row[:3]): Accuracy(int(row[3]), *map(float, row[4:])) for row in rows}


def accuracy_of(kind: Kind) -> tuple[Accuracy | None, str]:
    """The errors on real servers of this kind, if any were checked, and a sentence for the user."""
    name = f"{kind.architecture} models on the {kind.hardware} with engine={kind.engine}"
    if (own := _checked().get(kind)) is None:
        return None, f"Its kind ({name}) was never checked against a real server."
    return own, (
        f"On {own.cases} real runs of {name}, its median error was {own.e2e:.0%} end to end, "
        f"{own.tpot:.0%} for a token and {own.ttft:.0%} for the first "
        f"(p90: {own.e2e_p90:.0%}, {own.tpot_p90:.0%}, {own.ttft_p90:.0%}). "
        "Those had a fixed concurrency, and no long shared prefixes."
    )
