"""The worked example that opens docs/policies.md."""

import json
import re
import shlex
from pathlib import Path

from tests.support.commands import call

PAGE = (Path(__file__).parents[3] / "docs" / "policies.md").read_text()


def test_its_command_gives_its_table(tmp_path):
    (tmp_path / "my_policy.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    command = re.search(r"^sglang-repro (.+)", PAGE.replace("\\\n", ""), re.MULTILINE)[1]
    done = call(*shlex.split(command), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = [json.loads(file.read_text()) for file in sorted(tmp_path.rglob("result.json"))]
    cached = [result["counts"]["cached_tokens"] for result in results]
    assert "| 3,000 | {:,} | {:,} |\n| 6,000 | {:,} | {:,} |".format(*cached) in PAGE
