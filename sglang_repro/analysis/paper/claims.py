"""The paper's claims, and two answers for each: is the effect there, and how large is it?"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sglang_repro.analysis.paper import rules
from sglang_repro.analysis.paper.ablations import every_part
from sglang_repro.analysis.paper.evidence import Finding, Source, sources
from sglang_repro.analysis.paper.fidelity import held_out_error
from sglang_repro.analysis.paper.optimisations import is_plain
from sglang_repro.analysis.paper.reported_values import BASELINES
from sglang_repro.analysis.statistics.engines import PAPERS_RULES, TODAYS_RULES
from sglang_repro.analysis.statistics.labels import provenance
from sglang_repro.results.cells import Cell

PLAIN = "our engine without the paper's ideas, for vLLM 0.2.5"
TODAY = "the fastest of today's engines"
# The first is like for like. A gain over the others also holds our kernels.
AGAINST: dict[str, rules.IsBaseline] = {
    PLAIN: is_plain,
    "the fastest peer set up as in the paper": rules.systems(*BASELINES),
    TODAY: rules.systems("vllm", "llama_cpp", "openvino", "sglang_upstream"),
}
NOT_PUBLIC = "that month of traffic is not public"
EFFECT, SIZE = "Is the effect there?", "Its size"

Findings = Mapping[Source, Finding]


class Claim(NamedTuple):
    number: str
    says: str
    paper: str
    rule: rules.Rule | str
    """The rule that decides it, or why it cannot be tested."""
    tested_on: str = ""
    """The workload, and the baseline."""
    experiment: str = ""
    model: str | None = "llama-2-7b"
    """The model on which the paper showed it. None if it depends on no model or GPU."""
    needs_model: bool = False
    can_be_simulated: bool = False
    """The simulator gives it a verdict: it is about counts, or about hardware that few have."""
    first_rules: str = PAPERS_RULES
    """Whose rules of scheduling head its row, if both ran."""


def _experiment(baseline: str, mode: str = "throughput") -> str:
    """The experiment that measures against this baseline. `paper` leaves today's engines out."""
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


def _larger(number: str, name: str, paper: str, model: str, figure: str) -> Claim:
    tested_on, rule = f"all workloads, against {PLAIN}", rules.larger_model(figure)
    return Claim(number, f"Gains hold on {name}", paper, rule, tested_on, figure, model, True, True)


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
    return Claim(number, says, paper, rule, tested_on, "fig13", needs_model=True, can_be_simulated=True)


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
        can_be_simulated=True,
        first_rules=TODAYS_RULES,  # The theorem assumes that a batch computes a shared prefix once.
    ),
    _larger("C7", "Mixtral-8x7B", "1.5x to 36x", "mixtral", "fig7"),
    _larger("C8", "Llama-2-70B", "1.3x to 33x", "llama-2-70b", "fig12"),
    *_visual_gains("C9", "Images", 6.4, "llava_image"),
    *_visual_gains("C10", "Video", 5, "llava_video"),
    Claim(
        "C11",
        "More hits: larger batches, more throughput, sooner first tokens",
        "3.4x in throughput",
        rules.more_hits,
        "tree_of_thought, with the cache's depth limited",
        "fig8ab",
    ),
    Claim("C12", "Every component is needed", "qualitative", every_part, "six ablations", "fig8c"),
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
        "C17",
        "The router",
        "linear scaling, optimal hit rate",
        rules.router,
        "mmlu, on replicas",
        "router",
        can_be_simulated=True,
    ),
    Claim(
        "C18",
        "Code movement by GPT-4",
        "12 of 15 keep their meaning",
        "it needs GPT-4, and a person to judge the meaning",
    ),
    Claim("C19", "Hit rates in Chatbot Arena", "52.4% and 74.1%", NOT_PUBLIC),
    Claim("C20", "First-token latency in Chatbot Arena", "1.7x lower", NOT_PUBLIC),
    Claim("C21", "Lines of code on a plain API", "2.1x", "it depends on who writes them"),
]


def claim_rows(cells: list[Cell]) -> list[dict[str, str]]:
    """A row for each claim, against the first of its baselines."""
    return [_row(claim, first, claim.can_be_simulated) for claim, first, _ in _judged(cells) if _leads(claim)]


def other_rows(cells: list[Cell]) -> list[dict[str, str]]:
    """Against the other baselines, and under the other rules."""
    return [
        _row(claim._replace(tested_on=f"{claim.tested_on}, under {source.rules}"), {source: finding}, True)
        for claim, first, rest in _judged(cells)
        for source, finding in (rest if _leads(claim) else {**first, **rest}).items()
    ]


def _leads(claim: Claim) -> bool:
    return claim is next(one for one in CLAIMS if one.number == claim.number)


def _judged(cells: list[Cell]) -> Iterator[tuple[Claim, Findings, Findings]]:
    """One measured and one simulated finding come first: sound ones, and then by their rules."""
    kinds = {(claim.model, claim.needs_model) for claim in CLAIMS}
    chosen = {(model, needed): sources(cells, model, needs_model=needed) for model, needed in kinds}
    for claim in CLAIMS:
        found = {
            source: finding
            for source, own in chosen[claim.model, claim.needs_model].items()
            if callable(claim.rule) and (finding := claim.rule(own))
        }
        ranked = sorted(found, key=lambda one: (not found[one].weaknesses, one.rules == claim.first_rules))
        best = {source.is_simulated: source for source in ranked}
        first = {source: found.pop(source) for source in sorted(best.values())}
        yield claim, first, found


def _row(claim: Claim, found: Findings, simulator_answers: bool) -> dict[str, str]:
    effects, sizes, evidence = [], [], []
    for source, finding in found.items():
        stand_ins = ", ".join(dict.fromkeys(_stand_ins(finding.cells)))
        evidence.append(f"{source}: {_evidence(finding)}" + f"; stand-ins: {stand_ins}" * bool(stand_ins))
        if simulator_answers or not source.is_simulated:
            label, (effect, size) = "simulated: " * source.is_simulated, finding.answers
            effects.append(label + effect + " (stand-in)" * bool(stand_ins))
            sizes += [label + size] * bool(size)
    if any(source.is_simulated for source in found):
        evidence.append(held_out_error())
    if isinstance(claim.rule, str):
        effects, rule = [f"not testable here: {claim.rule}"], ""
    else:
        rule = " ".join(str(claim.rule.__doc__).split())
    figures = {source.is_simulated: finding.ours for source, finding in found.items()}
    return {
        "Claim": f"{claim.number}. {claim.says}",
        "Tested on": claim.tested_on,
        EFFECT: "; ".join(effects) or f"not measured: run +experiment={claim.experiment}",
        SIZE: "; ".join(sizes),
        "The paper": claim.paper,
        "Measured": figures.get(False, ""),
        "Simulated": figures.get(True, ""),
        "Rule": rule,
        "Evidence": ". ".join(evidence),
        "Set-up": " ".join(provenance(finding.cells) for finding in found.values()),
    }


def _evidence(finding: Finding) -> str:
    def counted(counts: list[int], noun: str) -> str:
        least, most = min(counts), max(counts)
        return f"{least:,}" + f" to {most:,}" * (most > least) + f" {noun}" + "s" * (most > 1)

    rounds = counted([len(cell.rounds) for cell in finding.cells], "round")
    programs = counted([cell.result["workload"]["size"] for cell in finding.cells], "program")
    others = dict.fromkeys(cell.system for cell in finding.cells if not cell.is_own_engine)
    return "; ".join([f"{rounds} of {programs}", *(f"on {name}" for name in others), *finding.weaknesses])


def _stand_ins(cells: Sequence[Cell]) -> Iterator[str]:
    for cell in cells:
        if cell.result["workload"].get("stand_in") or cell.result["workload"]["data_source"] == "sample":
            yield f"the data of {cell.workload}"
        if cell.system == "vllm_paper":
            yield "today's vLLM without its cache, for 0.2.5"
        if cell.system == "own_api":
            yield "our own server, for the API"
