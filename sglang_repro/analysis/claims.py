"""The paper's claims, and a verdict on each that is computed from result files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_repro.analysis import rules
from sglang_repro.analysis.cells import Cell
from sglang_repro.analysis.figures import set_up
from sglang_repro.analysis.paper import BASELINES

TODAY = ("vllm", "llama_cpp")
GAIN = "Holds at 80% of the paper's gain, and partly from 1.1x."
CHAT = (
    "Holds if both are within 20% of the paper's or further apart; partly if short gains 1.1x more than long."
)
LARGER = "It needs GPUs, since simulated timings decide nothing. It would hold at 1.1x on every workload."


class Claim(NamedTuple):
    number: str
    says: str
    paper: str
    rule_in_words: str
    """Or, without a sweep, why it cannot be tested."""
    sweep: str = ""
    rule: rules.Rule | None = None
    model: str | None = "llama-2-7b"
    """The paper's, on a GPU. None if the claim depends on neither."""


CLAIMS = [
    Claim(
        "C1",
        "Throughput gain, on the paper's baselines",
        "up to 6.4x",
        GAIN,
        "fig5",
        rules.gain(6.4, BASELINES),
    ),
    Claim("C1", "The same, on today's engines", "up to 6.4x", GAIN, "peers", rules.gain(6.4, TODAY)),
    Claim(
        "C2", "Latency gain, on the paper's baselines", "up to 3.7x", GAIN, "fig6", rules.gain(3.7, BASELINES)
    ),
    Claim("C2", "The same, on today's vLLM", "up to 3.7x", GAIN, "fig6", rules.gain(3.7, TODAY)),
    Claim("C3", "Short chat gains, long chat hardly", "1.85x and 1.01x", CHAT, "fig5", rules.chat(BASELINES)),
    Claim("C3", "The same, on today's engines", "1.85x and 1.01x", CHAT, "peers", rules.chat(TODAY)),
    Claim(
        "C4", "Hit rates", "50% to 99%", "All in that range; partly if most are.", "fig13", rules.hit_rates
    ),
    Claim(
        "C5",
        "Share of the optimal hit rate",
        "96%",
        "A mean of 95%; partly from 80%.",
        "fig13",
        rules.share_of_optimum,
    ),
    Claim(
        "C6",
        "Longest match first is optimal offline",
        "exact",
        "Equal, in a pool that evicts; partly within 1%.",
        "theorem",
        rules.theorem,
        None,
    ),
    Claim("C7", "Gains hold on Mixtral-8x7B", "1.5x to 36x", LARGER, "fig7", rules.larger_model, "mixtral"),
    Claim(
        "C8", "Gains hold on Llama-2-70B", "1.3x to 33x", LARGER, "fig12", rules.larger_model, "llama-2-70b"
    ),
    Claim(
        "C9",
        "Images, on Transformers",
        "6.4x",
        GAIN,
        "table2",
        rules.gain(6.4, ["transformers"], workload="llava_image"),
        "llava",
    ),
    Claim(
        "C9",
        "The same, on today's vLLM",
        "6.4x",
        GAIN,
        "table2",
        rules.gain(6.4, TODAY, workload="llava_image"),
        "llava",
    ),
    Claim(
        "C10",
        "Video, on Transformers",
        "5x",
        GAIN,
        "table2",
        rules.gain(5, ["transformers"], workload="llava_video"),
        "llava",
    ),
    Claim(
        "C10",
        "The same, on today's vLLM",
        "5x",
        GAIN,
        "table2",
        rules.gain(5, TODAY, workload="llava_video"),
        "llava",
    ),
    Claim(
        "C11",
        "More hits: larger batches, more throughput, sooner first tokens",
        "a trend",
        "All three rank correlations reach 0.8; partly if one does.",
        "fig8ab",
        rules.more_hits,
    ),
    Claim(
        "C12",
        "Every component is needed",
        "qualitative",
        "Each of the six ablations costs 1.1x somewhere; partly if some do.",
        "fig8c",
        rules.every_part,
    ),
    Claim(
        "C13",
        "The tree's upkeep, without reuse",
        "under 0.3%",
        "Under 0.3%; partly under 1%.",
        "overhead",
        rules.upkeep,
    ),
    Claim(
        "C14",
        "The compressed FSM, on JSON",
        "1.6x",
        GAIN,
        "fsm",
        rules.gain(1.6, workload="json_object", variant="jump_forward=False"),
    ),
    Claim(
        "C15",
        "Rebuilding the FSM for each request",
        "2.4x slower",
        GAIN,
        "fsm",
        rules.gain(2.4, workload="json_object", variant="fsm_cache=False"),
    ),
    Claim(
        "C16",
        "API speculation",
        "about 3x fewer input tokens",
        GAIN,
        "speculation",
        rules.speculation,
        "gpt-3.5",
    ),
    Claim(
        "C17",
        "The router",
        "linear scaling, optimal hit rate",
        "Partly, at 95% of one engine's hit rate. Scaling needs a device for each replica.",
        "router",
        rules.router,
    ),
    Claim(
        "C18",
        "Code movement by GPT-4",
        "12 of 15 keep their meaning",
        "It needs GPT-4, and a person to judge the meaning.",
    ),
    Claim("C19", "Hit rates in Chatbot Arena", "52.4% and 74.1%", "That month of traffic is not public."),
    Claim(
        "C20", "First-token latency in Chatbot Arena", "1.7x lower", "That month of traffic is not public."
    ),
    Claim(
        "C21",
        "Lines of code on a plain API",
        "2.1x",
        "It depends on who writes them, and no result file holds it.",
    ),
]


def claim_rows(cells: list[Cell]) -> list[dict[str, str]]:
    rows = []
    for claim in CLAIMS:
        own = [cell for cell in cells if cell.sweep == claim.sweep and cell.is_measured]
        finding = claim.rule(own) if claim.rule and own else None
        stand_ins = "; ".join(dict.fromkeys(_stand_ins(finding.rests_on or own))) if finding else ""
        rows.append(
            {
                "Claim": f"{claim.number}. {claim.says}",
                "The paper": claim.paper,
                "Ours": finding.ours if finding else "",
                "Verdict": _verdict(claim, own, finding) + " (stand-in)" * bool(stand_ins),
                "Rule, or reason": claim.rule_in_words,
                "Set-up": set_up(own) + f". Stand-ins: {stand_ins}" * bool(stand_ins) if finding else "",
            }
        )
    return rows


def _verdict(claim: Claim, cells: list[Cell], finding: rules.Finding | None) -> str:
    if claim.rule is None or (finding is None and claim.rule is rules.larger_model):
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
