"""The paper's claims, and a verdict on each that is computed from result files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_repro.analysis import rules
from sglang_repro.analysis.figures import set_up
from sglang_repro.analysis.paper import BASELINES
from sglang_repro.results.cells import Cell

TODAY = ("vllm", "llama_cpp", "openvino")
NOT_PUBLIC = "That month of traffic is not public."


class Claim(NamedTuple):
    number: str
    says: str
    paper: str
    sweep: str | None
    rule: rules.Rule | str
    """Or why it cannot be tested."""
    model: str | None = "llama-2-7b"
    """The paper's, on a GPU. None if the claim depends on neither."""


def _gain(number: str, says: str, factor: float, sweep: str, systems: Sequence[str]) -> Claim:
    """On some systems, at the best of the workloads."""
    return Claim(number, says, f"up to {factor:g}x", sweep, rules.gain(factor, systems))


def _visual_gains(number: str, inputs: str, factor: float, workload: str) -> Iterator[Claim]:
    peers = {f"{inputs}, on Transformers": ("transformers",), "The same, on today's vLLM": TODAY}
    for says, systems in peers.items():
        rule = rules.gain(factor, systems, workload=workload)
        yield Claim(number, says, f"{factor:g}x", "table2", rule, "llava")


def _fsm_gain(number: str, says: str, factor: float, variant: str, wording: str = "") -> Claim:
    rule = rules.gain(factor, workload="json_object", variant=variant)
    return Claim(number, says, f"{factor:g}x{wording}", "fsm", rule)


CLAIMS = [
    _gain("C1", "Throughput gain, on the paper's baselines", 6.4, "fig5", BASELINES),
    _gain("C1", "The same, on today's engines", 6.4, "peers", TODAY),
    _gain("C2", "Latency gain, on the paper's baselines", 3.7, "fig6", BASELINES),
    _gain("C2", "The same, on today's vLLM", 3.7, "fig6", TODAY),
    Claim("C3", "Short chat gains, long chat hardly", "1.85x and 1.01x", "fig5", rules.chat(BASELINES)),
    Claim("C3", "The same, on today's engines", "1.85x and 1.01x", "peers", rules.chat(TODAY)),
    Claim("C4", "Hit rates", "50% to 99%", "fig13", rules.hit_rates),
    Claim("C5", "Share of the optimal hit rate", "96%", "fig13", rules.share_of_optimum),
    Claim("C6", "Longest match first is optimal offline", "exact", "theorem", rules.theorem, None),
    Claim("C7", "Gains hold on Mixtral-8x7B", "1.5x to 36x", "fig7", rules.larger_model, "mixtral"),
    Claim("C8", "Gains hold on Llama-2-70B", "1.3x to 33x", "fig12", rules.larger_model, "llama-2-70b"),
    *_visual_gains("C9", "Images", 6.4, "llava_image"),
    *_visual_gains("C10", "Video", 5, "llava_video"),
    Claim(
        "C11",
        "More hits: larger batches, more throughput, sooner first tokens",
        "a trend",
        "fig8ab",
        rules.more_hits,
    ),
    Claim("C12", "Every component is needed", "qualitative", "fig8c", rules.every_part),
    Claim("C13", "The tree's upkeep, without reuse", "under 0.3%", "overhead", rules.upkeep),
    _fsm_gain("C14", "The compressed FSM, on JSON", 1.6, "jump_forward=False"),
    _fsm_gain("C15", "Rebuilding the FSM for each request", 2.4, "fsm_cache=False", " slower"),
    Claim(
        "C16", "API speculation", "about 3x fewer input tokens", "speculation", rules.speculation, "gpt-3.5"
    ),
    Claim("C17", "The router", "linear scaling, optimal hit rate", "router", rules.router),
    Claim(
        "C18",
        "Code movement by GPT-4",
        "12 of 15 keep their meaning",
        None,
        "It needs GPT-4, and a person to judge the meaning.",
    ),
    Claim("C19", "Hit rates in Chatbot Arena", "52.4% and 74.1%", None, NOT_PUBLIC),
    Claim("C20", "First-token latency in Chatbot Arena", "1.7x lower", None, NOT_PUBLIC),
    Claim(
        "C21",
        "Lines of code on a plain API",
        "2.1x",
        None,
        "It depends on who writes them, and no result file holds it.",
    ),
]


def claim_rows(cells: list[Cell]) -> list[dict[str, str]]:
    rows = []
    for claim in CLAIMS:
        own = [cell for cell in cells if cell.sweep == claim.sweep and cell.is_measured]
        finding = claim.rule(own) if callable(claim.rule) and own else None
        stand_ins = "; ".join(dict.fromkeys(_stand_ins(finding.rests_on or own))) if finding else ""
        wording = claim.rule if isinstance(claim.rule, str) else str(claim.rule.__doc__)
        rows.append(
            {
                "Claim": f"{claim.number}. {claim.says}",
                "The paper": claim.paper,
                "Ours": finding.ours if finding else "",
                "Verdict": _verdict(claim, own, finding) + " (stand-in)" * bool(stand_ins),
                "Rule, or reason": " ".join(wording.split()),
                "Set-up": set_up(own) + f". Stand-ins: {stand_ins}" * bool(stand_ins) if finding else "",
            }
        )
    return rows


def _verdict(claim: Claim, cells: list[Cell], finding: rules.Finding | None) -> str:
    if isinstance(claim.rule, str) or (finding is None and claim.rule is rules.larger_model):
        return "not testable here"
    if finding is None:
        return f"not measured: run +experiment={claim.sweep}"
    if finding.outcome != "yes":
        return "partly" if finding.outcome == "partly" else "does not hold here"
    is_the_papers = claim.model is None or all(
        claim.model in cell.result["model"]["path"].lower()
        and not cell.result["model"].get("random_weights")
        and cell.result["system"].get("device") == "cuda"
        and cell.config["scale"] == "paper"
        for cell in cells
    )
    return "reproduced" if is_the_papers else "holds on another set-up"


def _stand_ins(cells: Sequence[Cell]) -> Iterator[str]:
    for cell in cells:
        if cell.result["workload"].get("stand_in"):
            yield f"the data of {cell.workload}"
        if cell.is_simulated:
            yield "made-up outputs"
        if cell.system == "vllm_paper":
            yield "today's vLLM without its cache, for 0.2.5"
        if cell.system == "own_api":
            yield "our own server, for the API"
