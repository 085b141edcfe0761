from sglang_repro.protocol import Ceilings
from tests.support.commands import call, read_result

SLOW, FAST = Ceilings(93e9, 20e9), Ceilings(181e9, 19e9)


def test_a_better_probe_in_a_later_round_holds_for_the_earlier_ones(tiny_model, tmp_path, monkeypatch):
    probes = iter([SLOW, FAST])
    monkeypatch.setattr("tests.support.commands.ceilings_once", lambda *_: next(probes))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shape = ["workload=shared_prefix", "workload.size=2", "workload.shared=8", "workload.output=2"]
    done = call("run", f"model.path={tiny_model}", *shape, "repeats=2", "out=out", cwd=tmp_path)
    result, _ = read_result(tmp_path / "out")
    assert [one["metrics"]["roofline"]["operations_per_s"] for one in result["repeats"]] == [181e9] * 2
    assert "varies (93 to 181 GFLOP/s)" in result["warnings"][-1]
    assert (result["warning_kinds"][-1], (tmp_path / "cache" / "sglang-repro").exists()) == (
        "ceilings",
        False,
    )
    assert "varies" in done.stdout
