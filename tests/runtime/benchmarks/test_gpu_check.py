import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sglang_repro.runtime.benchmarks import gpu_agreement, gpu_check
from sglang_repro.runtime.benchmarks.gpu_timings import TINY
from sglang_repro.runtime.core.overlap import OverlapCore
from sglang_repro.runtime.simulation.cards import load_card

pytest.importorskip("triton")

MET = {
    "name": "Fast",
    "value": 0.8,
    "rounds": [0.8, 0.75, 0.9],
    "target": 0.7,
    "runs": [{"graph_share": 0.5}],
}
MISSED = {"name": "Slow", "value": 3, "rounds": [3], "target": 2, "is_limit": True, "runs": []}
FAULTS = {
    "kernels": "import os, sys; print('illegal memory access', file=sys.stderr, flush=True); os.abort()",
    "engine": f"import time; print('row: {json.dumps(MET)}', flush=True); time.sleep(60)",
    "rates": f"print('a library talks'); print('row: {json.dumps(MISSED)}')",
}


def test_a_part_that_crashes_or_hangs_is_reported_and_the_rest_run(tmp_path, monkeypatch):
    run_part = gpu_check.run_part

    def run_fault(name, _):
        monkeypatch.setattr(gpu_check, "PART_LIMIT_S", 1.5 if name == "engine" else 60)
        return run_part(name, [sys.executable, "-S", "-c", FAULTS.get(name, "")])

    monkeypatch.setattr(gpu_check, "run_part", run_fault)
    monkeypatch.setattr("sys.argv", ["", "--tiny", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="1"):
        gpu_check.main()
    report = (tmp_path / "report.md").read_text()
    for expected in (
        "- triton: ",
        "| Part: kernels | FAILED |",
        "illegal memory access\n    (exit code -6)",
        "| Fast | 0.80 (0.75 to 0.90), for at least 0.70: met (50% of steps replayed) |",
        "(no end in 1.5 s)",
        "| Slow | 3.00 (3.00 to 3.00), for at most 2.00: MISSED |",
    ):
        assert expected in report


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_engines_check_notices_a_blank_that_was_never_filled(monkeypatch):
    plan = OverlapCore._schedule_after

    def forgetful(*given):
        for chunk in (batch := plan(*given)).values():
            chunk.follows = None
        return batch

    monkeypatch.setattr(OverlapCore, "_schedule_after", forgetful)
    assert "are off by" in next(gpu_agreement.check_engine("triton", TINY))["failure"]


@pytest.mark.slow
def test_it_rehearses_and_writes_its_results(tmp_path):
    command = [Path(__file__).parents[3] / "scripts" / "gpu-check", "--tiny", "--out", tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    checks, timings = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("kernels", "timings"))
    assert [one["failure"] for one in checks["kernels"]] == [None, None, None]
    assert load_card(str(tmp_path / "card.yaml")).kernel("product").stand_in == "h100"  # Too few timings.
    assert (len(timings["timings"]), timings["is_rehearsal"]) == (5, True)
    assert (tmp_path / "report.md").read_text() in done.stdout
