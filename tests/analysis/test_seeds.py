import pytest

import sglang_repro as sgl
from sglang_repro.analysis.statistics.comparison import comparison_rows
from sglang_repro.analysis.statistics.seeds import over_seeds
from tests.support.results import made_up, stored

ARRIVALS = {"mode": "arrivals", "rate": 2}


def seeded(seed, seconds, router="prefix", **config):
    system, spread = {"seed": seed, "router": router}, {"mean": seconds, "p99": 2 * seconds}
    return made_up([1], system=system, config={"seed": seed, **config}, ttft_s=spread, latency_s=spread)


def test_seeds_give_a_mean_with_its_interval_and_pair_two_systems(tmp_path):
    cells = [seeded(seed, 1 + seed, **ARRIVALS) for seed in (0, 1, 2)]
    cells += [seeded(seed, 2 + 2 * seed, "session", **ARRIVALS) for seed in (2, 1, 0)]
    ours, theirs = comparison_rows(cells)
    assert ours["Mean first token (s)"] == "2 (-0.484 to 4.48)"
    assert theirs["Ours is faster by"] == "2.00x (2.00 to 2.00) in mean latency"
    assert "mean of 3 seeds" in ours["Notes"]
    assert "Programs/s" not in ours
    figure = sgl.plot_results(stored(cells, tmp_path))
    assert [bar.get_width() for bar in figure.axes[0].patches] == [2, 4, 4, 8]
    assert list(figure.axes[0].lines[0].get_xdata()) == pytest.approx([-0.484, 4.484], abs=1e-3)
    assert "3 seeds" in figure.get_suptitle().replace("\n", " ")
    by_seed = sgl.plot_results(tmp_path, x="seed", y="ttft_s.mean", hue="system.router")
    assert list(by_seed.axes[0].lines[0].get_ydata()) == [1, 2, 3]


def test_seeds_stay_pooled_and_paired_after_a_failure_and_a_resumption():
    cells = [seeded(seed, 1 + seed, **ARRIVALS) for seed in range(4)]
    cells += [seeded(seed, 2 + 2 * seed, "session", **ARRIVALS) for seed in range(4)]
    for resumed in (cells[3], cells[7]):
        resumed.result["sweep"], resumed.config["resume"] = "later", True
    assert [row["Notes"].partition(",")[0] for row in comparison_rows(cells)] == ["mean of 4 seeds"] * 2
    assert "not in alternating rounds" not in str(comparison_rows(cells))
    cells[5].result["reason"], cells[5].metrics["programs_per_s"] = "it crashed", None
    _, theirs, failed = comparison_rows(cells)
    assert theirs["Ours is faster by"] == "2.00x (2.00 to 2.00) in mean latency"
    assert ("router=session" in failed["System"], failed["Notes"]) == (True, "failed: it crashed")


def test_a_sweep_that_was_interrupted_in_its_second_seed_stays_paired():
    cells = [seeded(0, 1, **ARRIVALS), seeded(0, 2, "session", **ARRIVALS), seeded(1, 9, **ARRIVALS)]
    cells[2].result["repeats"][0]["complete"] = False
    ours, theirs = comparison_rows(cells)
    assert (ours["Mean first token (s)"], ours["System"]) == ("1", "sglang-repro router=prefix")
    assert theirs["Ours is faster by"] == "2.00x (one round) in mean latency"


def test_the_only_cell_of_a_load_is_still_told_from_the_other_systems():
    cells = [seeded(0, 1), seeded(0, 2, "session"), seeded(0, 1, **ARRIVALS)]
    assert comparison_rows(cells)[2]["System"] == "sglang-repro router=prefix"


def test_a_seed_that_changed_nothing_is_called_so():
    [row] = comparison_rows([seeded(seed, 1 + seed) for seed in (0, 1)])
    assert "SEED CHANGED NOTHING" in row["Notes"]
    assert len(over_seeds([seeded(0, 1), seeded(0, 2)])) == 2


def test_a_setting_that_changed_the_pool_shows_it():
    cells = [made_up([1], system={"tp": ranks, "kv_tokens": None}) for ranks in (1, 2)]
    for cell, size in zip(cells, (1000, 2500), strict=True):
        cell.result["system"]["kv_tokens"] = size
    assert comparison_rows(cells)[1]["System"].endswith("tp=2 (pool of 2,500 tokens)")
