"""`scripts/gpu-check`: checks the GPU path against the reference, times a Llama-7B shape, and reports."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.utils import collect_env

from sglang_repro.inputs.devices import CPU, choose_device
from sglang_repro.runtime.benchmarks import gpu_agreement, gpu_operators, gpu_timings
from sglang_repro.runtime.benchmarks.gpu_timings import FULL, TINY, Row

PARTS = {
    "kernels": gpu_agreement.check_kernels,
    "engine": gpu_agreement.check_engine,
    "planning": gpu_timings.time_planning_a_step,
    "rates": gpu_timings.time_rates,
    "shared-prefix": gpu_timings.time_shared_prefix,
    "cache": gpu_timings.time_cache,
    "operators": gpu_operators.time_operators,
}
PACKAGES = ("sglang-repro", "torch", "triton", "flashinfer-python", "transformers", "numpy")
PART_LIMIT_S, LOG_LINES = 600, 30
ROW_MARK = "row: "


def run_part(name: str, command: list[str]) -> list[Row]:
    """In a process of its own, since a kernel that faults leaves the GPU unusable to its process."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=PART_LIMIT_S)
        out, log, cause = done.stdout, done.stderr, done.returncode and f"exit code {done.returncode}"
    except subprocess.TimeoutExpired as hung:
        out, log, cause = hung.stdout or b"", hung.stderr or b"", f"no end in {PART_LIMIT_S} s"
    lines = out.decode(errors="replace").splitlines()
    rows = [json.loads(line.removeprefix(ROW_MARK)) for line in lines if line.startswith(ROW_MARK)]
    if cause:
        tail = log.decode(errors="replace").strip().splitlines()[-LOG_LINES:]
        rows.append({"name": f"Part: {name}", "failure": "\n".join([*tail, f"({cause})"])})
    return rows


def verdict(row: Row) -> str:
    if "target" not in row:
        return "FAILED" if row["failure"] else "passed"
    value, target, is_limit = row["value"], row["target"], row.get("is_limit")
    is_met = value <= target if is_limit else value >= target
    text = f"{value:.2f} ({min(row['rounds']):.2f} to {max(row['rounds']):.2f}), "
    text += f"for at {'most' if is_limit else 'least'} {target:.2f}: {'met' if is_met else 'MISSED'}"
    return text + "".join(f" ({run['graph_share']:.0%} of steps replayed)" for run in row["runs"][:1])


def report(setup: dict[str, Any], rows: list[Row]) -> str:
    facts = {name: value for name, value in setup.items() if name != "packages"} | setup["packages"]
    lines = ["# gpu-check", "", *(f"- {name}: {value}" for name, value in facts.items())]
    lines += ["", "| Check | Result |", "|---|---|", *(f"| {row['name']} | {verdict(row)} |" for row in rows)]
    for row in rows:
        if row.get("failure"):
            lines += ["", f"## {row['name']}", "", *(f"    {line}" for line in row["failure"].splitlines())]
    return "\n".join(lines) + "\n"


def describe_machine(device: torch.device) -> dict[str, Any]:
    facts = {"gpu": None, "platform": platform.platform(), "python": platform.python_version()}
    if device != CPU:
        gpu = torch.cuda.get_device_properties(device)
        facts |= {
            "gpu": gpu.name,
            "memory": f"{gpu.total_memory / 1e9:.0f} GB",
            "capability": f"sm_{gpu.major}{gpu.minor}",
            "cuda": torch.version.cuda,
            "driver": collect_env.get_nvidia_driver_version(collect_env.run),
        }
    versions = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    return {**facts, "packages": versions}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs", time.strftime("gpu-check_%Y-%m-%d_%H-%M-%S"))
    )
    parser.add_argument("--kernels", choices=["triton", "flashinfer"], default="triton")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose timings mean nothing")
    parser.add_argument("--part", choices=list(PARTS), help="run only this, here, and print its rows as JSON")
    options = parser.parse_args()
    device = choose_device("auto")
    if device == CPU and not (options.tiny and os.environ.get("TRITON_INTERPRET") == "1"):
        raise SystemExit(
            "error: there is no GPU; TRITON_INTERPRET=1 scripts/gpu-check --tiny rehearses without one"
        )
    if find_spec(options.kernels) is None:
        raise SystemExit(f"error: {options.kernels} is not installed")
    if options.part:
        for row in PARTS[options.part](options.kernels, TINY if options.tiny else FULL):
            print(ROW_MARK + json.dumps(row), flush=True)
        return

    options.out.mkdir(parents=True, exist_ok=True)
    setup = describe_machine(device) | {"is_rehearsal": options.tiny, "kernels_name": options.kernels}
    rows: list[Row] = []
    for name in PARTS:
        print(f"Running: {name}", file=sys.stderr)
        rows += run_part(
            name, [sys.executable, "-m", f"{__package__}.gpu_check", *sys.argv[1:], "--part", name]
        )
        for card in [row.pop("card") for row in rows if "card" in row]:
            (options.out / "card.yaml").write_text(card)
        for kind, is_timing in (("kernels", False), ("timings", True)):
            own = [row for row in rows if ("target" in row) == is_timing]
            (options.out / f"{kind}.json").write_text(json.dumps(setup | {kind: own}, indent=2) + "\n")
        (options.out / "report.md").write_text(report(setup, rows))
    print(f"{report(setup, rows)}\nAttach this to a bug report: {options.out / 'report.md'}")
    if any(row.get("failure") for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
