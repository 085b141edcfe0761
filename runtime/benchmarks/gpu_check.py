"""`scripts/gpu-check`: checks the GPU kernels against the reference, and times a Llama-7B shape."""

import argparse
import json
import os
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from sglang_repro.inputs.devices import CPU, choose_device, dtype_name
from sglang_repro.runtime.benchmarks.gpu_timings import FULL, TINY, measure, write_checkpoint
from sglang_repro.runtime.kernels import gpu_kernels
from sglang_repro.runtime.kernels.operands import Heads
from sglang_repro.runtime.kernels.trial import require_agreement

# Heads, and then the window and whether there are head norms.
CASES = [(Heads(32, 32, 128), 2000, False), (Heads(32, 8, 128), 40, True), (Heads(9, 3, 64), 2000, False)]


def check_kernels(name: str, device: torch.device, is_tiny: bool) -> list[dict[str, Any]]:
    rows = []
    for dtype in (torch.float16,) if is_tiny else (torch.float16, torch.bfloat16):
        for heads, window, head_norms in [(Heads(2, 1, 16), 2000, False)] if is_tiny else CASES:
            row: dict[str, Any] = {
                "kernels": name,
                "dtype": dtype_name(dtype),
                "heads": heads,
                "failure": None,
            }
            try:
                kernels = gpu_kernels(name, heads, device, dtype)
                settings: dict[str, Any] = {
                    "chunks": 3 if is_tiny else 14,
                    "window": window,
                    "head_norms": head_norms,
                }
                trials = [
                    require_agreement(kernels, heads, seed=n, **settings) for n in range(1 if is_tiny else 6)
                ]
                row["errors"] = {part: max(trial[part] for trial in trials) for part in trials[0]}
            except Exception as error:  # Compilers and drivers raise classes of their own.
                row["failure"] = f"{type(error).__name__}: {error}"
            print(
                f"{name}, {row['dtype']}, {heads}: {row['failure'] or 'equal to the reference'}", flush=True
            )
            rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs", time.strftime("gpu-check_%Y-%m-%d_%H-%M-%S"))
    )
    parser.add_argument("--kernels", choices=["triton", "flashinfer"], default="triton")
    parser.add_argument("--tiny", action="store_true", help="a rehearsal, whose timings mean nothing")
    options = parser.parse_args()
    device = choose_device("auto")
    if device == CPU and not (options.tiny and os.environ.get("TRITON_INTERPRET") == "1"):
        raise SystemExit(
            "error: there is no GPU; TRITON_INTERPRET=1 scripts/gpu-check --tiny rehearses without one"
        )
    if find_spec(options.kernels) is None:
        raise SystemExit(f"error: {options.kernels} is not installed")
    options.out.mkdir(parents=True, exist_ok=True)
    setup = {
        "gpu": None if device == CPU else torch.cuda.get_device_name(device),
        "is_rehearsal": options.tiny,
        "packages": {name: metadata.version(name) for name in ("torch", "triton", "transformers")},
    }

    def store(name: str, rows: list[dict[str, Any]]) -> None:
        (options.out / f"{name}.json").write_text(json.dumps(setup | {name: rows}, indent=2) + "\n")

    store("kernels", checks := check_kernels(options.kernels, device, options.tiny))
    if any(check["failure"] for check in checks):
        raise SystemExit(f"error: a kernel differs from the reference; see {options.out / 'kernels.json'}")
    timings: list[dict[str, Any]] = []
    sizes = TINY if options.tiny else FULL
    with tempfile.TemporaryDirectory() as folder:
        for timing in measure(write_checkpoint(Path(folder), sizes), options.kernels, sizes):
            verdict = "met" if timing["value"] >= timing["target"] else "MISSED"
            print(
                f"{timing['name']}: {timing['value']:.2f}, for a target of {timing['target']:.2f}: {verdict}"
            )
            store("timings", timings := [*timings, timing])
    print(f"Results: {options.out}")


if __name__ == "__main__":
    main()
