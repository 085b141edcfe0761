"""The paper's evaluation: findings.md, and the README's summary of it."""

import math
import re
from collections import Counter
from functools import cache
from itertools import product
from statistics import geometric_mean

from sglang_repro.analysis.paper import claims as verdicts
from sglang_repro.analysis.paper.ablations import PARTS
from sglang_repro.analysis.paper.attribution import ENGINE, ladders
from sglang_repro.analysis.paper.claims import EFFECT, SIZE
from sglang_repro.analysis.paper.evidence import LEAST_GAIN, NEAR, Gain, find_gain
from sglang_repro.analysis.paper.fidelity import fits, held_out_error
from sglang_repro.analysis.paper.optimisations import CACHE, FRONTEND, is_plain
from sglang_repro.analysis.paper.reported_values import BARS, FIG8C, FIG8C_WORKLOADS
from sglang_repro.analysis.paper.rules import ablation, at_the_papers_sizes
from sglang_repro.analysis.statistics.engines import PAPERS_RULES
from sglang_repro.results.cells import grouped
from tests.support.figures.published import Missing, the
from tests.support.figures.wording import bold, code, listed, number, span, table, times

FIGURES = {
    "5": "throughput",
    "6": "latency",
    "7": "Mixtral",
    "8c": "ablations",
    "12": "Llama-2-70B",
    "13": "hit rates",
}
SIMULATED = ("fig5_simulated", "fig6_simulated", "fig7", "fig8c_simulated", "fig12")
ABLATED = {
    "Simulated, 2024": "fig8c_simulated",
    "Simulated, today": "fig8c_simulated_today",
    "Measured, 2024": "fig8c",
    "Measured, today": "fig8c_today",
}
ANSWERS = {"yes": "is there in", "partly": "partly there in", "no": "absent in", "cannot": "open in"}
HINT, ORDER = "hint=False", "schedule=fcfs"
RULES = {
    "cache_prompts=computed": "a prompt is cached once it is computed",
    "cache_prompts=planned": "a prompt is cached once its step is planned",
    "admission=headroom": "with our admission",
    "prefill_first=False": "prompts go in chunks, beside decoding",
}


def claims(results):
    rows = _testable(results)
    yield table([_columns(row, "Claim", "The paper", "Measured", "Simulated", EFFECT, SIZE) for row in rows])
    results.expect(len(_claim_rows(results.published)) - len(rows) == 4, "the other four claims")
    yield f"{held_out_error()}. None of those cards is the paper's."


def other_baselines(results):
    rows = [row for row in verdicts.other_rows(results.published.cells) if row["Measured"]]
    for claim, first, rest in _judged(results.published):
        others = rest if verdicts._leads(claim) else first | rest
        results.cite([cell for one in others.values() for cell in one.cells if not cell.is_simulated])
    for row in rows:
        row["Claim"] = row["Claim"].partition(".")[0]
        row["Tested on"] = re.sub(r"\w+_\w+|mmlu", r"`\g<0>`", row["Tested on"])
        row["Tested on"] = re.sub(r"(against .*), under today's rules", r"\1", row["Tested on"])
    yield table([_columns(row, "Claim", "Tested on", "Measured", EFFECT, SIZE) for row in rows])


def theorem(results):
    (row,) = (row for row in _claim_rows(results.published) if row["Claim"].startswith("C6."))
    results.expect(row["Measured"], "find claim C6")
    results.sweep("theorem")
    yield f"> {EFFECT} {bold(row[EFFECT])}. Measured: {row['Measured']}."


def ablations(results):
    sweeps, rows = dict(zip(ABLATED, results.each(*ABLATED.values()), strict=True)), []
    for (setting, part), workload in product(PARTS.items(), FIG8C_WORKLOADS):
        gains = {title: find_gain(cells, workload, ablation(setting)) for title, cells in sweeps.items()}
        if gains["Measured, 2024"]:
            theirs = f"{_papers_cost(setting, workload):.2f}x"
            ours = {title: gain.estimate.spelled() if gain else "" for title, gain in gains.items()}
            rows.append({"Without": part, "On": code(workload), "The paper": theirs} | ours)
    yield table(rows)


def hint_and_order(results):
    then, today, mixed = results.each("fig8c_simulated", "fig8c_simulated_today", "rules_simulated")
    by_rule = grouped(mixed, _changed_rule)
    engines = {f"The paper's, but {words}": by_rule[rule] for rule, words in RULES.items() if rule in by_rule}
    engines = {"The paper's": then, **engines, "Today's": today}
    costs = {
        title: [_cost(cells, "llm_judge", one) for one in (HINT, ORDER)] for title, cells in engines.items()
    }
    yield table(
        [
            {"Rules": title, "Without the hint": f"{unhinted:.2f}x", "In arrival order": f"{unsorted:.2f}x"}
            for title, (unhinted, unsorted) in costs.items()
        ]
    )

    bought, early = costs["The paper's"], costs[f"The paper's, but {RULES['cache_prompts=planned']}"]
    results.expect(min(bought) >= LEAST_GAIN, "the hint and the order bought something in 2024")
    results.expect(max(early[0], costs["Today's"][0]) < LEAST_GAIN, "that one rule makes the hint needless")
    yield f"""**The hint bought {times(bought[0])} in 2024,** where the paper has
        {times(_papers_cost(HINT, "llm_judge"))}. A prompt then entered the tree only once its request had
        finished. So without the hint, each of the judge's six branches computed and held its own copy of the
        article. Our engine enters a prompt as soon as its step is planned (`cache_prompts=planned`), and that
        one rule makes the hint needless."""

    results.expect(
        max(early[1], costs["Today's"][1]) < LEAST_GAIN, "the order no longer matters to the judge"
    )
    yield f"""**Longest match first bought {times(bought[1])} on the judge.** In arrival order, a hinted
        article could be evicted before its branches were admitted, and then all six computed it again. The
        same rule cuts such a miss to one copy, so the order no longer matters to the judge."""

    chats = [_cost(cells, "multi_turn_short", ORDER) for cells in (then, today)]
    results.expect(min(chats) >= LEAST_GAIN, "the order still matters when memory is short")
    yield f"""**The order still matters when memory is short.** On short chat it bought {times(chats[0])} in
        2024 and buys {times(chats[1])} today, where the paper has
        {times(_papers_cost(ORDER, "multi_turn_short"))}. The histories do not all fit, and arrival order
        cycles through them, so that each is evicted just before its turn."""


def attribution(results):
    found, rows = ladders(results.sweep("fig5")), []
    shown = {ENGINE: "Kernels and engine", CACHE: "Prefix cache", FRONTEND: "Parallel branches"}
    for ladder in found:
        steps = {title: ladder.parts[part].estimate.value for part, title in shown.items()}
        whole = ladder.whole.estimate
        steps["The rest"] = whole.value / math.prod(steps.values())
        factors = {title: f"{factor:.2f}" for title, factor in steps.items()}
        rows.append({"Workload": code(ladder.rungs[0].workload), **factors, "Whole gain": whole.spelled()})
    yield table(rows)
    yield f"""The geometric mean is {times(geometric_mean(one.whole.estimate.value for one in found))}, of
        which {times(_part(found, CACHE))} is the prefix cache, and {times(_part(found, ENGINE))} our kernels
        and engine. The rest is scheduling, the FSM and shared-prefix attention. They have little to do here,
        since the pool has room and few tokens follow a pattern."""
    for ladder in found:
        yield from (f"- On {code(ladder.whole.ours.workload)}: {caveat}." for caveat in ladder.whole.caveats)
    results.expect(max(float(row["The rest"]) for row in rows) < 1.3, "they have little to do here")


def hit_rates(results):
    rows, far = [], []
    for cell in at_the_papers_sizes(results.sweep("fig5_simulated")):
        ours = [100 * cell.metrics[name] for name in ("hit_rate", "optimal_hit_rate")]
        theirs = BARS[cell.workload].fig13
        far += [code(cell.workload)] * (abs(ours[1] - theirs[1]) > 3)
        figures = (f"{rate:.1f}" for pair in zip(ours, theirs, strict=True) for rate in pair)
        titles = ["Workload", "Hit rate", "The paper's", "Optimum", "The paper's optimum"]
        rows.append(dict(zip(titles, [code(cell.workload), *figures], strict=True)))
    yield table(rows)
    yield (
        f"The optimum is within 3 points of the paper's on {number(len(rows) - len(far))} of the"
        f" {number(len(rows))} workloads" + f", and not on {listed(far, 'or')}" * bool(far) + "."
    )


def simulated_figures(results):
    found, rows = _fits(results), []
    for figure, fit in found.items():
        worst = max(fit.points, key=lambda point: point.error)
        spell = "{:.0%}".format if figure == "13" else times
        rows.append(
            {
                "The paper's figure": f"{figure}, {FIGURES[figure]}",
                "Rank correlation": f"{fit.rank:.2f}",
                "Error": f"{fit.error:.2f}x",
                "The worst bar": code(worst.name),
                "Simulated": spell(worst.simulated),
                "The paper": spell(worst.real),
            }
        )
    yield table(rows)
    # The page goes on to name these.
    bars = {point.name: point for figure in ("8c", "13") for point in found[figure].points}
    for bar in (f"llm_judge {ORDER}", "llm_judge cache=table", "tree_of_thought"):
        results.expect(bars[bar].simulated < 0.98 * bars[bar].real, f"{bar} falls short of the paper's bar")


def findings_in_brief(results):
    rows = _testable(results)
    answers = Counter(map(_answer, rows))
    counts = listed(f"{words} {answers[answer]}" for answer, words in ANSWERS.items() if answers[answer])
    simulated = sum("simulated" in row[EFFECT] for row in rows)
    smaller = sum(f"under {NEAR:.0%}" in row[SIZE] for row in rows)
    yield f"""- **Of the {len(rows)} claims that we can test,** the effect {counts}. The simulator has a say
        in {number(simulated)} of these answers. In {number(smaller)}, the effect or a part of it is under
        {NEAR:.0%} of the paper's size."""

    cells = results.sweep("fig5")
    gains = {name: gain.estimate for name in BARS if (gain := find_gain(cells, name, is_plain))}
    results.expect(_part(found := ladders(cells), CACHE) > _part(found, FRONTEND), "mostly by the cache")
    yield f"""- **The paper's ideas make the same engine {span(one.value for one in gains.values())} as fast**
        on {number(len(gains))} workloads, mostly by the prefix cache. On MMLU, where the paper has 6.4x, we
        measure {gains["mmlu"].spelled()}."""

    found = {figure: fit for figure, fit in _fits(results).items() if figure != "13"}
    ranks = span((fit.rank for fit in found.values()), "{:.2f}".format)
    worst = max((point for fit in found.values() for point in fit.points), key=lambda point: point.error)
    yield f"""- **Simulated under the rules of the paper's engines,** its {number(len(found))} figures of
        speed come out within {span(fit.error for fit in found.values())} on average, with rank
        correlations of {ranks}. Single bars are off by up to {times(worst.error)}. We fitted nothing to
        those bars, but **we knew them** when we wrote the workloads and the rules."""


@cache
def _claim_rows(published):
    return verdicts.claim_rows(published.cells)


@cache
def _judged(published):
    return list(verdicts._judged(published.cells))


def _testable(results):
    rows = [row for row in _claim_rows(results.published) if not row[EFFECT].startswith("not testable")]
    if absent := [f"{row['Claim']} is {row[EFFECT]}" for row in rows if "not measured" in row[EFFECT]]:
        raise Missing("; ".join(absent))
    for claim, first, _ in _judged(results.published):
        results.cite([cell for one in first.values() for cell in one.cells if verdicts._leads(claim)])
    return rows


def _answer(row):
    """A claim with a measured and a simulated half holds only partly if they differ."""
    halves = {re.match(r"(?:simulated: )?(\w+)", half)[1] for half in row[EFFECT].split("; simulated: ")}
    return halves.pop() if len(halves) == 1 else "cannot" if "cannot" in halves else "partly"


def _columns(row, *titles):
    """Without intervals of no width, and with "of the paper's" said once."""
    cells = {title: re.sub(r" \(([\d.%]+) to \1\)", "", row[title]) for title in titles}
    size = re.sub(r" of the paper's(?=:| on|$)", "", cells.pop(SIZE))
    return cells | {"Its size, beside the paper's": size}


def _cost(cells, workload, setting):
    """Of an ablation. Unlike `find_gain`, it also takes an engine with a rule changed."""
    whole = {"workload": workload, "cache": "radix", "schedule": "lpm"}
    whole |= {"frontend__parallel": True, "frontend__hint": True}
    changed = {HINT: {"frontend__hint": False}, ORDER: {"schedule": "fcfs"}}[setting]
    return Gain(the(cells, **whole), the(cells, **whole | changed)).estimate.value


def _papers_cost(setting, workload):
    return 1 / FIG8C[setting][FIG8C_WORKLOADS.index(workload)]


def _changed_rule(cell):
    settings = {f"{name}={value}" for name, value in cell.config["system"].items()}
    return next((rule for rule in RULES if rule in settings), None)


def _part(found, name):
    return geometric_mean(ladder.parts[name].estimate.value for ladder in found)


def _fits(results):
    fitted = fits(results.sweep(*SIMULATED)).items()
    found = {against.what.split()[-1]: fit for against, fit in fitted if against.rules == PAPERS_RULES}
    if absent := [figure for figure in FIGURES if figure not in found]:
        raise Missing(f"too few cells under the paper's rules pair up for Figure {listed(absent, 'or')}")
    return {figure: found[figure] for figure in FIGURES}
