"""Figures and the table of results, on made-up results."""

import matplotlib
import pytest
from matplotlib.colors import to_hex

import sglang_repro as sgl
from sglang_repro.analysis.figures.selection import draw
from sglang_repro.analysis.figures.style import COLOURS
from sglang_repro.analysis.statistics.comparison import comparison_rows
from tests.support.commands import call
from tests.support.results import PLAIN, made_up, stored

VLLM = {"name": "vllm"}


def pools():
    return [
        made_up(
            [1, 1, 1], system={"eviction": policy, "kv_tokens": size}, hit_rate=[rate, rate + 0.1, rate + 0.2]
        )
        for policy, size, rate in [("lru", 100, 0.1), ("lru", 200, 0.3), ("lfu", 100, 0.2), ("lfu", 200, 0.5)]
    ]


def lines_of(figure):
    lines = [line for axes in figure.axes for line in axes.lines if not line.get_label().startswith("_")]
    return {line.get_label(): [round(float(y), 3) for y in line.get_ydata()] for line in lines}


def test_a_system_has_one_colour_and_the_papers_value_is_a_mark_beside_a_latency():
    latency = {"mode": "latency"}
    (speed,) = draw([made_up([4] * 3), made_up([1] * 3, system=PLAIN), made_up([2] * 3, system=VLLM)]).axes
    cells = [made_up([n] * 3, system=one, config=latency) for n, one in ((4, {}), (2, VLLM), (1, PLAIN))]
    (time,) = draw(cells).axes
    ends = [
        {to_hex(bar.get_facecolor()).upper(): bar.get_x() + bar.get_width() for bar in one.patches}
        for one in (speed, time)
    ]
    assert ends[0] == pytest.approx({COLOURS["sglang_plain"]: 0.25, COLOURS["vllm"]: 0.5})
    assert ends[1] == pytest.approx({COLOURS["sglang_plain"]: 4, COLOURS["vllm"]: 2})
    marks = [[line.get_xdata()[0] for line in one.lines if line.get_marker() == "d"] for one in (speed, time)]
    assert marks == [[0.153], [pytest.approx(0.286 / 0.141)]]
    assert time.get_xlabel() == "Latency, with\nsglang-repro in float32 as 1"


def test_bars_side_by_side_are_on_one_scale_though_our_engine_ran_at_two_precisions():
    cells = [made_up([2] * 3, system={"dtype": "auto"}), made_up([8] * 3), made_up([4] * 3, system=VLLM)]
    for cell in cells[1:]:
        cell.result["system"]["dtype"] = cell.config["system"]["dtype"] = "bfloat16"
    (axes,) = draw(cells).axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([0.25, 0.5])


def test_a_figure_goes_by_what_was_measured_and_is_fit_to_print(tmp_path):
    figure = sgl.plot_results(stored(pools(), tmp_path / "fig5"))
    assert lines_of(figure) == {"lru": [0.2, 0.4], "lfu": [0.3, 0.6]}
    figure.savefig(tmp_path / "figure.pdf")
    pdf = (tmp_path / "figure.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf, figure.get_figwidth()) == (True, False, 3.4)
    assert matplotlib.rcParams["pdf.fonttype"] == matplotlib.rcParamsDefault["pdf.fonttype"]


def test_any_sweep_is_plotted_with_intervals_and_unlike_cells_are_never_pooled(tmp_path):
    folder = stored(pools(), tmp_path / "mine")
    figure = sgl.plot_results(folder, x="config.system.kv_tokens", y="hit_rate")
    assert lines_of(figure) == {"lru": [0.2, 0.4], "lfu": [0.3, 0.6]}
    assert list(figure.axes[0].lines[1].get_ydata()) == pytest.approx([0.2 - 0.248, 0.2 + 0.248], abs=1e-3)
    by_name = sgl.plot_results(folder, x="system.eviction", y="hit_rate", hue="system.kv_tokens")
    assert lines_of(by_name) == {"100": [0.2, 0.3], "200": [0.4, 0.6]}
    for columns, message in [
        ({"x": "system.kv_token"}, "no column 'system.kv_token'; there are system.kv_tokens"),
        ({"x": "seed", "y": "status"}, "holds no numbers"),
        ({"y": "hit_rate"}, "need an x"),
    ]:
        with pytest.raises(ValueError, match=message):
            sgl.plot_results(folder, **columns)
    done = call("report", "mine", "--x", "system.eviction", "--y", "hit_rat", cwd=tmp_path)
    assert (done.returncode, "there are hit_rate" in done.stderr) == (1, True)


def test_a_round_in_which_everything_failed_counts_only_in_a_plot_of_failures():
    cells = [made_up([4, 4, 4], programs_per_s=[4, 0, 4], failed=[0, 3, 0], system={"kv_tokens": 100})]
    drawn = [draw(cells, "system.kv_tokens", y).axes[0].lines[0] for y in ("programs_per_s", "failed")]
    assert [list(line.get_ydata()) for line in drawn] == [[4], [1]]


@pytest.mark.parametrize("read", ["load_results", "plot_results"])
def test_a_folder_may_start_at_home_and_a_damaged_result_is_named(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    next(stored(pools(), tmp_path / "mine").rglob("result.json")).write_text("{")
    with pytest.warns(UserWarning, match="result.json is left out"):
        getattr(sgl, read)("~/mine")


def test_a_plain_groupby_keeps_a_companion_apart(tmp_path):
    whole, companion = made_up([9] * 3), made_up([1] * 3)
    companion.result["is_companion"] = True
    frame = sgl.load_results(stored([whole, companion], tmp_path))
    assert frame.groupby("system")["programs_per_s"].mean().to_dict() == {"sglang": 9, "sglang (first 3)": 1}
    assert list(frame["is_companion"]) == [False] * 3 + [True] * 3


def test_a_report_on_two_servers_names_their_model_and_calls_neither_ours():
    cells = [made_up([n] * 3, system={"name": "openai", "label": f"port {n}"}) for n in (2, 1)]
    for cell in cells:
        cell.result["model"]["path"] = "their-model"
    assert "ours" not in str(comparison_rows(cells)).lower()
    assert draw(cells).get_suptitle() == "Measured: their-model on a server"
