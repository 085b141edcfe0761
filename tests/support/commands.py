import json
import subprocess
import sys

RUN = [sys.executable, "-m", "sglang_repro.run"]
SERVE = [sys.executable, "-m", "sglang_repro.serve"]


def run(*overrides, cwd, command=RUN, **options):
    return subprocess.run(
        [*command, *overrides], cwd=cwd, capture_output=True, text=True, timeout=300, **options
    )


def read_result(folder):
    lines = (folder / "programs.jsonl").read_text().splitlines()
    return json.loads((folder / "result.json").read_text()), [json.loads(line) for line in lines]
