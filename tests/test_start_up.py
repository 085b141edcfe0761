"""What a command shows first, and what it loads to do so."""

import json
import re
import sys

import pytest

from tests.support.commands import call, run
from tests.support.results import copy_of_fixture

LISTING_MODULES = (
    "import atexit, sys; from sglang_repro.__main__ import main; "
    "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
)
NEVER = {"torch", "transformers", "datasets", "scipy.stats"}
FOR_FIGURES = {"matplotlib", "pandas", "scipy.special"}


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        *((f"{verb} --help", set()) for verb in ("run", "serve", "explain", "compare", "report", "size")),
        ("compare result result", set()),
        ("report result", FOR_FIGURES),
    ],
)
def test_a_command_loads_nothing_slow_that_it_can_do_without(tmp_path, arguments, needed):
    copy_of_fixture(tmp_path / "result")
    done = run(*arguments.split(), cwd=tmp_path, command=[sys.executable, "-c", LISTING_MODULES])
    loaded = set(done.stderr.split())
    assert (done.returncode, "sglang_repro.command" in loaded) == (0, True), done.stderr
    assert not loaded & (NEVER | FOR_FIGURES - needed)


@pytest.mark.parametrize("verb", ["run", "serve"])
def test_help_is_a_short_page_whose_settings_exist(tmp_path, verb):
    page = call(verb, "--help", cwd=tmp_path).stdout
    assert (len(page.splitlines()) < 32, "_target_" in page, "--cfg job" in page) == (True, False, True)
    shown = dict(re.findall(r"(?<!\S)(\+?[a-z][\w.]*)=([^\s,;]+)", page))
    shown |= {"workload": "custom"} if verb == "run" else {}
    shown.pop("system", None)  # Ours, which has the system.* settings.
    done = call(verb, *map("=".join, shown.items()), "--cfg", "job", cwd=tmp_path)
    assert (done.returncode, len(shown) > 5, "kv_tokens" in done.stdout) == (0, True, True), done.stderr


def test_explain_reads_a_log_of_chats_without_torch(tmp_path):
    chat = json.dumps({"messages": [{"role": "user", "content": "The quick brown fox"}]})
    (tmp_path / "log.jsonl").write_text(f"{chat}\n" * 2)
    arguments = ["explain", "log.jsonl", "--json"]
    done = run(*arguments, cwd=tmp_path, command=[sys.executable, "-c", LISTING_MODULES])
    assert json.loads(done.stdout)["engine_hit_rate"] > 0.4
    assert {"tokenizers", "torch"} & set(done.stderr.split()) == {"tokenizers"}
