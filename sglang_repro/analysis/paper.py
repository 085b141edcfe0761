"""The paper's figures, as read from the vector graphics of arXiv 2312.07104v2. It prints no bar's value."""

from typing import NamedTuple

BASELINES = ("vllm_paper", "guidance_paper", "lmql")


class Bars(NamedTuple):
    fig5: tuple[float | None, ...]
    """Throughput of the baselines, with SGLang's as 1."""
    fig6: tuple[float | None, ...]
    """Latency of SGLang, and then of the baselines."""
    fig7: float
    fig12: float
    fig13: tuple[float, float]
    """Achieved and optimal hit rate, in per cent."""


BARS = {
    "mmlu": Bars((0.153, 0.156, 0.04), (0.141, 0.286, 0.259, 1.0), 0.146, 0.153, (85.0, 85.0)),
    "react": Bars((0.2, 0.102, 0.016), (0.129, 0.165, 0.153, 1.0), 0.123, 0.129, (93.5, 93.9)),
    "generative_agents": Bars((0.909, 0.641, 0.214), (0.214, 0.235, 0.333, 1.0), 0.668, 0.601, (90.9, 91.1)),
    "tree_of_thought": Bars((0.498, 0.021, 0.011), (0.046, 0.166, 0.517, 1.0), 0.292, 0.366, (98.6, 98.9)),
    "skeleton_of_thought": Bars((0.363, 0.021, 0.009), (0.109, 0.358, 0.431, 1.0), 0.667, 0.76, (92.2, 94.6)),
    "llm_judge": Bars((0.415, 0.069, 0.025), (0.086, 0.303, 0.367, 1.0), 0.348, 0.499, (72.3, 73.3)),
    "hellaswag": Bars((0.033, None, 0.013), (0.057, 0.414, None, 1.0), 0.028, 0.031, (97.9, 97.9)),
    "json_decode": Bars((0.352, 0.066, None), (0.249, 1.0, 0.458, None), 0.104, 0.184, (87.9, 87.9)),
    "multi_turn_short": Bars((0.542, None, None), (0.758, 1.0, None, None), 0.429, 0.392, (49.5, 60.5)),
    "multi_turn_long": Bars((0.986, None, None), (1.009, 1.0, None, None), 0.581, 0.674, (57.0, 74.4)),
    "rag": Bars((0.195, None, None), (0.672, 1.0, None, None), 0.121, 0.194, (90.1, 92.8)),
}
FIG8C_WORKLOADS = ("llm_judge", "tree_of_thought", "mmlu", "multi_turn_short")
FIG8C = {
    "cache=none": (0.41, 0.28, 0.16, 0.54),
    "cache=table": (0.47, 0.37, 0.60, 0.88),
    "schedule=fcfs": (0.15, 0.36, 0.98, 0.55),
    "schedule=random": (0.50, 0.47, 0.98, 0.68),
    "parallel=False": (0.53, 0.36, 0.98, 0.95),
    "hint=False": (0.51, 0.87, 0.98, 0.98),
}
OTHERS = {
    ("table2", "llava_image", "transformers"): 0.18 / 1.15,
    ("table2", "llava_video", "transformers"): 0.02 / 0.10,
    ("fsm", "json_object", "jump_forward=False"): 1 / 1.6,
    ("fsm", "json_object", "fsm_cache=False"): 1 / 2.4,
}


def relative_speed(sweep: str, workload: str, system: str, variant: str) -> float | None:
    """Of a baseline or an ablation, with SGLang's as 1. None where the paper has no bar."""
    if sweep == "fig8c" and variant in FIG8C and workload in FIG8C_WORKLOADS:
        return FIG8C[variant][FIG8C_WORKLOADS.index(workload)]
    if (bars := BARS.get(workload)) is None:
        return OTHERS.get((sweep, workload, variant))
    if sweep == "fig5" and system in BASELINES:
        return bars.fig5[BASELINES.index(system)]
    if sweep == "fig6" and system in BASELINES:
        own, theirs = bars.fig6[0], bars.fig6[1 + BASELINES.index(system)]
        return own and theirs and own / theirs
    return {"fig7": bars.fig7, "fig12": bars.fig12}.get(sweep)
