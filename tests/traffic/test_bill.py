"""The bill, and the gate that judges it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from sglang_repro.analysis.report.traffic_summary import money
from sglang_repro.traffic.report.gate import read_baseline, regressions
from sglang_repro.traffic.report.prices import INPUT, OUTPUT, READ, WRITE, Prices
from tests.support.commands import call
from tests.support.logs import text, vendor_log, write_log

LISTED = {
    "claude-opus-4-5": {INPUT: 5, READ: 0.5, WRITE: 6, OUTPUT: 25, f"{INPUT}_above_200k_tokens": 10},
    "openai/gpt-4o": {INPUT: 2, READ: 1, OUTPUT: 10},
}


def test_the_bill_is_the_logs_own_counts_at_each_models_prices(explain):
    claude = {"input_tokens": 100, "cache_read_input_tokens": 2000, "cache_creation_input_tokens": 300}
    claude |= {"cache_creation": {"ephemeral_1h_input_tokens": 200}, "output_tokens": 10}
    gpt = {"prompt_tokens": 1000, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 400}}
    records = [
        *vendor_log(1, model="claude-opus-4-5-20251101", usage=claude, metadata={"team": "a"}),
        *vendor_log(1, model="gpt-4o", usage=gpt, metadata={"team": "b"}),
        {"model": "claude-opus-4-5", "input_tokens": 300_000, "output_tokens": 0},
    ]
    result = explain(records, prices=Prices(listed=LISTED), by="metadata.team")
    costs = {"(none)": 300_000 * 10, "a": 500 + 1000 + 100 * 6 + 200 * 10 + 250, "b": 1200 + 400 + 200}
    assert {name: group["cost"] for name, group in result["groups"].items()} == pytest.approx(costs)
    assert result["cost"] == pytest.approx(sum(costs.values()))
    assert result["cost_without_cache"] == pytest.approx(3e6 + 2400 * 5 + 2000 + 450)
    assert result["logged_hit_rate"] == pytest.approx(2400 / 3400)


@pytest.mark.parametrize(
    ("entry", "named"), [(None, "no input_cost_per_token for the model"), ({INPUT: "3"}, "must be a number")]
)
def test_a_model_without_a_sound_price_is_refused(explain, entry, named):
    model = "us.anthropic.claude-opus-4-5-20251101-v1:0"
    with pytest.raises(ValueError, match=named) as error:
        explain(vendor_log(1, model=model), prices=Prices(listed={model: entry}))
    assert model in str(error.value)


def test_a_model_has_the_price_that_is_listed_with_its_date(explain):
    prices = Prices({INPUT: 9}, {"claude-haiku-4-5-20251001": {INPUT: 2}})
    assert (
        explain([{"model": "claude-haiku-4-5", "usage": {"input_tokens": 10}}], prices=prices)["cost"] == 20
    )


@pytest.mark.parametrize("ttl", ["5m", "1h"])
def test_a_write_whose_price_is_0_costs_what_other_input_does(explain, ttl):
    records = vendor_log(1, own=1100, cache_control={"type": "ephemeral", "ttl": ttl})
    result = explain(records, prices=Prices({INPUT: 1, READ: 0.1, WRITE: 0}))
    assert result["cost"] == result["cost_without_cache"]


def test_a_small_amount_has_no_exponent():
    assert money(5.781e-5, {"currency": "USD"}) == "0.0000578 USD"


def test_the_page_opens_with_the_bill_and_knows_no_model_that_was_not_named(tmp_path):
    log = write_log(tmp_path / "log", vendor_log(3, system=text(9000, 0), user="<b>"))
    (tmp_path / "prices").write_text(json.dumps({"claude-sonnet-4-5": {INPUT: 1e-3, READ: 1e-4}}))
    options = "--price-file", "prices", "--currency", "EUR", "--by", "tenant", "--html", "page"
    done, page = call("explain", log, *options, cwd=tmp_path), (tmp_path / "page").read_text()
    opening = page.split("<section>")[1]
    assert (opening.count(" EUR</td>"), "No block has a breakpoint" in opening) == (3, True)
    assert ("<td>&lt;b&gt;</td>" in page, "context" in page, " GB" in done.stdout) == (True, False, False)


def test_a_preset_gives_its_sizes_without_access_to_its_model(tmp_path):
    log = write_log(tmp_path / "log", [{"hash_ids": [1]}])
    done = call("explain", log, "--model", "llama-3.1-8b", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["kv_bytes_per_token"] == 2 * 2 * 32 * 8 * 128


def prompts(opening="", rules=400, own=100):
    return vendor_log(8, own=own, model="org/m", system=f"{opening}{text(rules, 0)}")


NOW, LATER = "It is 2026-03-02 09:00:01. ", "It is 2026-03-02 09:07:44. "


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (prompts(), prompts(rules=100), None),
        (prompts(), prompts("We open at 9:00, and have since 2019-05-01. Be brief. "), None),
        (prompts(), prompts(own=200), "costs 5"),
        (prompts(), prompts(NOW), "timestamp"),
        (prompts(), prompts("The time is now 14:05. "), "timestamp"),
        (prompts(), prompts("Run 123e4567-e89b-42d3-a456-426614174000. "), "An id"),
        (prompts(NOW), prompts(NOW), None),
        (prompts(NOW), prompts(LATER), "timestamp"),
    ],
)
def test_the_gate_judges_cost_and_values_that_will_change(explain, tmp_path, old, new, cause):
    (tmp_path / "old").write_text(json.dumps(explain(old)))
    baseline = read_baseline(tmp_path / "old")
    failures = list(regressions(explain(new, baseline["steady_values"]), baseline, 0.01))
    assert [cause in failure for failure in failures] == [True] * bool(cause)


def test_a_prompt_full_of_timestamps_is_not_decoded_for_each(explain, tokenizer):
    times = [f"10:{n // 60:02}:{n % 60:02}" for n in range(100)]
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        result = explain(prompts(" ".join(times) + " ", rules=20))
    assert (result["steady_values"], decode.call_count < len(times)) == (times, True)


def test_a_baseline_without_a_cost_is_judged_by_its_attainable_rate(explain):
    whole = explain(prompts(NOW))
    old = {key: whole[key] for key in ("optimal_hit_rate", "prompt_tokens", "requests")} | {"kinds": set()}
    verdicts = [any(regressions(explain(prompts(NOW, own=own)), old, 0.01)) for own in (100, 200)]
    assert verdicts == [False, True]


@pytest.mark.slow
def test_the_workflow_fails_a_clock_and_passes_a_sentence(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    program = (docs / "traffic.md").read_text().partition("# my_agent.py\n")[2].partition("```")[0]
    workflow, file = yaml.safe_load((docs / "gate.yml").read_text()), tmp_path / "my_agent.py"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | workflow["env"] | {"BASE": "HEAD", "PATH": path}}

    def run(script):
        return subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **options)

    file.write_text(program)
    run(
        "git init && git add . && git -c user.name=a -c user.email=a@example.com commit -m old"
    ).check_returncode()
    for opening, status in (("Be brief, and be kind to all.", 0), ("It is {time.ctime()}.", 1)):
        file.write_text("import time\n" + program.replace('f"{job}', f'f"{opening} {{job}}'))
        done = run(workflow["jobs"]["gate"]["steps"][-1]["run"])
        assert (done.returncode, "failed: A timestamp" in done.stderr) == (status, bool(status)), done.stderr
