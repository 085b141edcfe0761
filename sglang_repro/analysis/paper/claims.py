"""The paper's claims, and a verdict on each that is computed from result files."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_repro.analysis.paper import rules
from sglang_repro.analysis.paper.evidence import Finding
from sglang_repro.analysis.paper.optimisations import is_plain
from sglang_repro.analysis.paper.reported_values import BASELINES
from sglang_repro.analysis.statistics.labels import set_up
from sglang_repro.results.cells import Cell

PLAIN = "the plain engine, for vLLM 0.2.5"
TODAY = "the fastest of today's engines"
# The first is like for like. A gain over the others also holds our kernels.
AGAINST: dict[str, rules.IsBaseline] = {
    PLAIN: is_plain,
    "the fastest peer set up as in the paper": rules.systems(*BASELINES),
    TODAY: rules.systems("vllm", "llama_cpp", "openvino", "sglang_upstream"),
}
NOT_PUBLIC = "That month of traffic is not public."
VERDICTS = {"yes": "holds on another set-up", "partly": "partly", "no": "does not hold here"}


class Claim(NamedTuple):
    number: str
    says: str
    paper: str
    rule: rules.Rule | str
    """Or why it cannot be tested."""
    tested_on: str = ""
    """The workload, and the baseline."""
    experiment: str = ""
    model: str | None = "llama-2-7b"
    """The paper's, on a GPU. None if the claim depends on neither."""
    needs_model: bool = False
    is_of_counts: bool = False
    """It is about the scheduler's counts and not about time, so the simulator can decide it."""


def _experiment(baseline: str, mode: str = "throughput") -> str:
    """The one that measures against it. `paper` leaves today's engines out."""
    if baseline != TODAY:
        return "paper"
    return "peers" if mode == "throughput" else "peers_latency"


def _gains(number: str, mode: str, factor: float, workload: str, *baselines: str) -> Iterator[Claim]:
    for name in baselines:
        rule = rules.gain(factor, workload, AGAINST[name], mode)
        says, tested_on = f"{mode.title()} gain", f"{workload}, against {name}"
        yield Claim(number, says, f"up to {factor:g}x", rule, tested_on, _experiment(name, mode))


def _chats() -> Iterator[Claim]:
    for name, baseline in AGAINST.items():
        says, tested_on = "Short chat gains, long chat hardly", f"both chats, against {name}"
        yield Claim("C3", says, "1.85x and 1.01x", rules.chat(baseline), tested_on, _experiment(name))


def _larger(number: str, name: str, paper: str, model: str) -> Claim:
    tested_on = f"all workloads, against {PLAIN}"
    return Claim(number, f"Gains hold on {name}", paper, rules.larger_model, tested_on, "", model, True)


def _visual_gains(number: str, inputs: str, factor: float, workload: str) -> Iterator[Claim]:
    against = {"Transformers": rules.systems("transformers"), "the plain engine": is_plain}
    for name, baseline in (against | {"today's vLLM": rules.systems("vllm")}).items():
        rule = rules.gain(factor, workload, baseline)
        yield Claim(number, inputs, f"{factor:g}x", rule, f"{workload}, against {name}", "table2", "llava")


def _fsm_gain(number: str, says: str, factor: float, setting: str) -> Claim:
    rule = rules.gain(factor, "json_object", rules.ablation(setting))
    return Claim(number, says, f"{factor:g}x", rule, f"json_object, against {setting}", "fsm")


def _counted(number: str, says: str, paper: str, rule: rules.Rule) -> Claim:
    tested_on = "all workloads, at the paper's sizes"
    return Claim(number, says, paper, rule, tested_on, "fig13", needs_model=True, is_of_counts=True)


CLAIMS = [
    *_gains("C1", "throughput", 6.4, "mmlu", *AGAINST),
    # No bar of Figure 6 is 3.7x. The nearest, and the largest over the fastest baseline, is this one's 3.6x.
    *_gains("C2", "latency", 3.7, "tree_of_thought", PLAIN, TODAY),
    *_chats(),
    _counted("C4", "Hit rates", "50% to 99%", rules.hit_rates),
    _counted("C5", "Share of the optimal hit rate", "96%", rules.share_of_optimum),
    Claim(
        "C6",
        "Longest match first is optimal offline",
        "exact",
        rules.theorem,
        "a batch of mmlu, against arrival order",
        "theorem",
        model=None,
        is_of_counts=True,
    ),
    _larger("C7", "Mixtral-8x7B", "1.5x to 36x", "mixtral"),
    _larger("C8", "Llama-2-70B", "1.3x to 33x", "llama-2-70b"),
    *_visual_gains("C9", "Images", 6.4, "llava_image"),
    *_visual_gains("C10", "Video", 5, "llava_video"),
    Claim(
        "C11",
        "More hits: larger batches, more throughput, sooner first tokens",
        "a trend",
        rules.more_hits,
        "tree_of_thought, with the cache's depth limited",
        "fig8ab",
    ),
    Claim("C12", "Every component is needed", "qualitative", rules.every_part, "six ablations", "fig8c"),
    Claim(
        "C13",
        "The tree's upkeep",
        "under 0.3%",
        rules.tree_overhead,
        "requests that share nothing",
        "overhead",
    ),
    _fsm_gain("C14", "The compressed FSM", 1.6, "jump_forward=False"),
    _fsm_gain("C15", "Keeping the FSM between requests", 2.4, "fsm_cache=False"),
    Claim(
        "C16",
        "API speculation",
        "about 3x fewer input tokens",
        rules.speculation,
        "api_extraction, against speculate=False",
        "speculation",
        "gpt-3.5",
    ),
    Claim(
        "C17", "The router", "linear scaling, optimal hit rate", rules.router, "mmlu, on replicas", "router"
    ),
    Claim(
        "C18",
        "Code movement by GPT-4",
        "12 of 15 keep their meaning",
        "It needs GPT-4, and a person to judge the meaning.",
    ),
    Claim("C19", "Hit rates in Chatbot Arena", "52.4% and 74.1%", NOT_PUBLIC),
    Claim("C20", "First-token latency in Chatbot Arena", "1.7x lower", NOT_PUBLIC),
    Claim("C21", "Lines of code on a plain API", "2.1x", "It depends on who writes them."),
]


def claim_rows(cells: list[Cell]) -> list[dict[str, str]]:
    rows = []
    for claim in CLAIMS:
        measured, simulated = (_find(claim, cells, is_simulated=one) for one in (False, True))
        finding = measured or (simulated if claim.is_of_counts else None)
        stand_ins = "; ".join(dict.fromkeys(_stand_ins(finding.cells))) if finding else ""
        wording = claim.rule if isinstance(claim.rule, str) else str(claim.rule.__doc__)
        rows.append(
            {
                "Claim": f"{claim.number}. {claim.says}",
                "Tested on": claim.tested_on,
                "The paper": claim.paper,
                "Ours": finding.ours if finding else "",
                "Verdict": _verdict(claim, finding) + " (stand-in)" * bool(stand_ins),
                "Evidence": _evidence(finding) if finding else "",
                "Simulated at the paper's scale": simulated.ours if simulated else "",
                "Rule, or reason": " ".join(wording.split()),
                "Set-up": set_up(finding.cells) + f". Stand-ins: {stand_ins}" * bool(stand_ins)
                if finding
                else "",
            }
        )
    return rows


def _find(claim: Claim, cells: list[Cell], *, is_simulated: bool) -> Finding | None:
    """A simulation counts only if it is of the paper's model. As in the paper, nothing is quantised."""
    cells = [cell for cell in cells if cell.is_measured and cell.is_simulated == is_simulated]
    cells = [cell for cell in cells if cell.result["system"].get("quantization", "none") == "none"]
    if claim.model and (is_simulated or claim.needs_model):
        cells = [cell for cell in cells if claim.model in cell.result["model"]["path"].lower()]
    return claim.rule(cells) if callable(claim.rule) else None


def _verdict(claim: Claim, finding: Finding | None) -> str:
    if finding is None:
        return (
            f"not measured: run +experiment={claim.experiment}" if claim.experiment else "not testable here"
        )
    if finding.outcome is None or finding.why_inconclusive:
        return "inconclusive"
    is_the_papers = claim.model is None or all(
        claim.model in cell.result["model"]["path"].lower()
        and not cell.result["model"].get("random_weights")
        and cell.result["system"].get("device") == "cuda"
        and cell.config["scale"] == "paper"
        for cell in finding.cells
    )
    return "reproduced" if finding.outcome == "yes" and is_the_papers else VERDICTS[finding.outcome]


def _evidence(finding: Finding) -> str:
    def counted(counts: list[int], noun: str) -> str:
        least, most = min(counts), max(counts)
        return f"{least:,}" + f" to {most:,}" * (most > least) + f" {noun}" + "s" * (most > 1)

    rounds = counted([len(cell.rounds) for cell in finding.cells], "round")
    programs = counted([cell.result["workload"]["size"] for cell in finding.cells], "program")
    others = dict.fromkeys(cell.system for cell in finding.cells if not cell.is_own_engine)
    return "; ".join(
        [f"{rounds} of {programs}", *(f"on {name}" for name in others), *finding.why_inconclusive]
    )


def _stand_ins(cells: Sequence[Cell]) -> Iterator[str]:
    for cell in cells:
        if cell.result["workload"].get("stand_in") or cell.result["workload"]["data_source"] == "sample":
            yield f"the data of {cell.workload}"
        if cell.is_simulated:
            yield "made-up outputs"
        if cell.system == "vllm_paper":
            yield "today's vLLM without its cache, for 0.2.5"
        if cell.system == "own_api":
            yield "our own server, for the API"
