from dataclasses import replace

import pytest

from sglang_repro.harness.ceilings import BestCeilings
from sglang_repro.protocol import Ceilings, SystemInfo
from tests.support.commands import call, read_result

CPU = SystemInfo(None, "float32", None, {}, {"device": "cpu", "threads": 2})
SLOW, FAST = Ceilings(93e9, 20e9), Ceilings(181e9, 19e9)


def probed(probe, info=CPU):
    (ceilings := BestCeilings()).add(probe, info)
    return ceilings


def test_a_later_run_is_held_to_the_best_that_the_cpu_has_shown():
    assert probed(FAST).warnings() == []
    later = probed(SLOW)
    assert later.best == Ceilings(181e9, 20e9)
    assert "varies (93 to 181 GFLOP/s)" in later.warnings()[0]


@pytest.mark.parametrize(
    "other", [replace(CPU, dtype="bfloat16"), replace(CPU, details=CPU.details | {"quantization": "int8"})]
)
def test_another_precision_lends_its_bandwidth_but_not_its_arithmetic(other):
    probed(Ceilings(1e15, 50e9), other)
    assert probed(SLOW).best == Ceilings(SLOW.operations_per_s, 50e9)


@pytest.mark.parametrize(
    "other",
    [
        *(replace(CPU, details=CPU.details | one) for one in ({"threads": 8}, {"is_simulated": True})),
        replace(CPU, details=CPU.details | {"device": "cuda"}),
    ],
)
def test_other_hardware_has_no_part_in_it(other):
    probed(Ceilings(1e15, 1e15), other)
    assert probed(SLOW).best == SLOW


@pytest.mark.parametrize("damage", ["", "[]", '{"operations_per_s": "x", "bytes_per_s": null}'])
def test_a_damaged_record_is_replaced(own_cache, damage):
    probed(SLOW)
    (file,) = own_cache.glob("sglang-repro/ceilings/*")
    file.write_text(damage)
    assert probed(FAST).best == FAST
    assert probed(SLOW).best.operations_per_s == FAST.operations_per_s


def test_a_better_probe_in_a_later_round_holds_for_the_earlier_ones(tiny_model, tmp_path, monkeypatch):
    probes = iter([SLOW, FAST])
    monkeypatch.setattr("tests.support.commands.ceilings_once", lambda *_: next(probes))
    shape = ["workload=shared_prefix", "workload.size=2", "workload.shared=8", "workload.output=2"]
    done = call("run", f"model.path={tiny_model}", *shape, "repeats=2", "out=out", cwd=tmp_path)
    result, _ = read_result(tmp_path / "out")
    assert [one["metrics"]["roofline"]["operations_per_s"] for one in result["repeats"]] == [181e9] * 2
    assert "varies" in result["warnings"][-1]
    assert "varies" in done.stdout
