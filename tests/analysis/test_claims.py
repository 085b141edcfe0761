"""Verdicts, on made-up results."""

import pytest

from sglang_repro.analysis.paper.attribution import attribution_rows
from sglang_repro.analysis.paper.claims import claim_rows
from sglang_repro.analysis.paper.fidelity import fidelity_rows
from sglang_repro.analysis.paper.reported_values import BARS, FIG8C
from tests.support.results import PLAIN, made_up

STEADY = [1, 1.01, 0.99]
SERIAL = {"parallel": False, "hint": False}


def times(factor, speeds=STEADY):
    return [factor * speed for speed in speeds]


def row_of(number, cells):
    return next(row for row in claim_rows(cells) if row["Claim"].startswith(f"{number}."))


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [
        (times(6), "holds on another set-up"),
        (times(3), "partly"),
        (times(1), "does not hold here"),
        ([4.5, 5.5, 6.5], "inconclusive"),
        ([0.9, 1.2, 1.5], "inconclusive"),
    ],
)
def test_a_verdict_needs_its_whole_interval_on_one_side_of_the_rule(speeds, verdict):
    row = row_of("C1", [made_up(speeds), made_up([1, 1, 1], system=PLAIN)])
    assert row["Verdict"] == verdict
    assert " to " in row["Ours"]
    assert row["Evidence"].startswith("3 rounds of 3 programs")
    assert ("straddles" in row["Evidence"]) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("weaken", "reason"),
    [
        (lambda result: result["repeats"].pop(), "fewer than 3 rounds"),
        (lambda result: result["repeats"][2].update(complete=False), "fewer than 3 rounds"),
        (lambda result: result.update(status="partial"), "only in part"),
        (lambda result: result["workload"].update(full_size=24), "only in part"),
        (lambda result: result["counts"].update(output_tokens=4), "unequal work (+33% output tokens)"),
        (lambda result: result.update(sweep="resumed"), "did not take turns"),
    ],
)
def test_weak_evidence_decides_nothing_however_large_the_gain(weaken, reason):
    baseline = made_up([1, 1, 1], system=PLAIN)
    weaken(baseline.result)
    row = row_of("C1", [made_up(times(20)), baseline])
    assert (row["Verdict"], reason in row["Evidence"]) == ("inconclusive", True)


def test_a_claim_takes_its_own_workload_the_papers_ideas_alone_and_the_best_founded_run():
    cells = [
        *(made_up(times(9), "tree_of_thought"), made_up(STEADY, "tree_of_thought", system=PLAIN)),
        *(made_up([8], sweep="lucky"), made_up([1], sweep="lucky", system=PLAIN)),
        *(
            made_up(times(7)),
            made_up(times(3), system={"tree_attention": False}),
            made_up(STEADY, system=PLAIN),
        ),
    ]
    assert row_of("C1", cells)["Ours"].startswith("3.00x")
    assert row_of("C2", cells)["Verdict"] == "not measured: run +experiment=paper"
    numbers = dict.fromkeys(row["Claim"].partition(".")[0] for row in claim_rows(cells))
    assert list(numbers) == [f"C{number}" for number in range(1, 22)]


def test_a_verdict_names_only_the_stand_ins_that_it_rests_on():
    cells = [made_up(times(9)), *(made_up(STEADY, system={"name": name}) for name in ("vllm_paper", "vllm"))]
    _, paper, today = (row for row in claim_rows(cells) if row["Claim"].startswith("C1."))
    assert [("for 0.2.5" in row["Set-up"], "stand-in" in row["Verdict"]) for row in (paper, today)] == [
        (True, True),
        (False, False),
    ]


@pytest.mark.parametrize(
    ("control", "evicted", "verdict"),
    [(0.3, 9, "reproduced"), (0.7, 9, "inconclusive"), (0.3, 0, "inconclusive")],
)
def test_the_theorem_needs_a_control_that_falls_short_in_a_pool_that_evicts(control, evicted, verdict):
    figures = {"optimal_hit_rate": 0.7, "evicted_tokens": evicted}
    cells = [
        made_up(STEADY, system={"schedule": name, "lockstep": True}, hit_rate=rate, **figures)
        for name, rate in (("lpm", 0.7), ("fcfs", control))
    ]
    assert row_of("C6", cells)["Verdict"] == verdict


@pytest.mark.parametrize(
    ("without_hints", "verdict"),
    [(times(0.5), "holds on another set-up"), (STEADY, "partly"), ([0.7, 0.9, 1.1], "inconclusive")],
)
def test_every_part_is_needed_only_if_each_ablation_surely_costs(without_hints, verdict):
    cells = [made_up(STEADY, evicted_tokens=9)]
    for name, value in (setting.split("=") for setting in FIG8C):
        setting = {"frontend": {name: False}} if value == "False" else {"system": {name: value}}
        cells.append(made_up(without_hints if name == "hint" else times(0.5), evicted_tokens=9, **setting))
    assert row_of("C12", cells)["Verdict"] == verdict
    assert row_of("C12", cells[:-1])["Verdict"] == "inconclusive"


@pytest.mark.parametrize(("tokens", "verdict"), [(152, "inconclusive"), (20000, "holds on another set-up")])
def test_the_trees_upkeep_is_not_judged_on_a_few_tokens(tokens, verdict):
    assert (
        row_of("C13", [made_up(STEADY, "sharegpt", programs=100, prompt_tokens=tokens)])["Verdict"] == verdict
    )


def test_a_simulation_stands_beside_a_verdict_on_time_and_never_gives_one():
    cells = []
    for number, (workload, bars) in enumerate(BARS.items()):
        error = 2 if number == 0 else 1
        for speed, system, frontend in ((error / bars.fig5[0], {}, {}), (1, PLAIN, SERIAL)):
            system = system | {"name": "simulated", "hardware": "a10g"}
            cells.append(cell := made_up([speed], workload, "s", system, frontend, {"scale": "paper"}))
            cell.result["model"]["path"] = "Llama-2-7b"
            cell.result["system"] |= {"device": "cuda", "hardware": "a10g"}
    row = row_of("C1", cells)
    assert (row["Verdict"][:12], row["Simulated at the paper's scale"]) == ("not measured", "13.07x")
    (error,) = fidelity_rows(cells)
    assert (error["Values"], error["Mean error"]) == ("11", f"{2 ** (1 / 11):.2f}x")
    assert (error["Rank correlation"], error["Worst"]) == ("1.00", "mmlu: 13.1 for 6.54")


@pytest.mark.parametrize("has_patterns", [True, False])
def test_the_parts_multiply_to_the_whole_gain_in_the_order_that_they_were_added(has_patterns):
    off = {"tree_attention": False, "jump_forward": False}
    cells = [
        made_up(times(33)),
        made_up(times(30), system={"tree_attention": False}),
        *[made_up(times(24), system=off)] * has_patterns,
        made_up(times(12), system=off, frontend=SERIAL),
        made_up(times(8), system=off | {"schedule": "fcfs"}, frontend=SERIAL),
        made_up(times(2), system=PLAIN),
        made_up(STEADY, system={"name": "vllm_paper"}),
        made_up(times(5), system={"cache": "table"}),
    ]
    (row,) = attribution_rows(cells)
    parts = {name: float(value.partition("x")[0]) for name, value in row.items() if name[0].isdigit()}
    last = {"4. frontend parallelism": 2.5, "5. shared-prefix attention": 1.1}
    if has_patterns:
        last = {"4. frontend parallelism": 2, "5. compressed FSM": 1.25, "6. shared-prefix attention": 1.1}
    assert parts == {"1. kernels and engine": 2, "2. prefix cache": 4, "3. scheduling": 1.5, **last}
    assert (row["Over"], row["Whole gain"][:6]) == ("vllm_paper", "33.00x")
