"""Each rule of each engine, on a log in which it alone decides. A word is a token."""

import base64
import io
import random

import pytest
from PIL import Image

import sglang_repro as sgl
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.layer_cache import FullCache, WindowCache
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.traffic.engines.choice import EngineChoice
from sglang_repro.traffic.layout.synthetic_text import words
from sglang_repro.traffic.report.explanation import Explanation
from sglang_repro.traffic.report.prices import INPUT, READ, Prices
from sglang_repro.traffic.requests import Request
from tests.support.logs import text, vendor_log
from tests.support.qwen3_5 import write_qwen3_5

MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
PRICES = Prices({INPUT: 1, READ: 0.1})


def block(tokens, seed, control=None, key="cache_control"):
    return {"type": "text", "text": text(tokens, seed)} | ({key: control} if control else {})


def kinds(result):
    return [finding["kind"] for finding in result["findings"]]


def cached(result):
    return round(result["engine_hit_rate"] * result["prompt_tokens"])


def growing(added, marks=(-1,), calls=3):
    """A history that grows by those blocks in each call."""
    history, records = [block(1100, "start")], []
    for call in range(calls):
        marked = [
            one | {"cache_control": MARK} if at - len(history) in marks else one
            for at, one in enumerate(history)
        ]
        records.append({"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": marked}]})
        history += added(call)
    return records


@pytest.mark.parametrize(
    ("name", "rates", "cost", "found"),
    [
        ("anthropic_no_breakpoint", (0, 0), 0.074, ["breakpoints"]),
        ("anthropic_breakpoint_after_timestamp", (0, 0), 0.092, ["breakpoints"]),
        ("anthropic_beyond_lookback", (0, 0), 0.066, ["breakpoints"]),
        ("anthropic_one_hour_ttl", (0.875, 0.885), None, []),
        ("anthropic_tools_before_system", (0.75, 0.78), None, ["timestamp"]),
        ("anthropic_screenshot_in_tool_result", (0.855, 0.865), None, []),
        ("openai_under_minimum", (0, 0), None, ["under_minimum"]),
        ("vllm_salt_per_request", (0, 0), None, ["varying_salt"]),
        ("vllm_logged_hits_low", (0.9, 0.91), None, ["logged_hits_low"]),
        ("llama_cpp_cache_prompt_off", (0, 0), None, ["cache_prompt_off"]),
        ("sglang_short_prefix", (0.47, 0.48), None, []),
    ],
)
@pytest.mark.slow
def test_logs_whose_results_are_known(explain, data_dir, name, rates, cost, found):
    result = explain(
        data_dir.parent / "logs" / "vendors" / f"{name}.jsonl", prices=Prices({INPUT: 3e-6, READ: 3e-7})
    )
    assert (name.startswith(result["engine"]), kinds(result)) == (True, found)
    assert rates[0] <= result["engine_hit_rate"] <= rates[1]
    assert cost is None or result["cost"] == pytest.approx(cost, rel=0.025)


@pytest.mark.parametrize(
    ("model", "tokens", "hits"),
    [
        ("claude-sonnet-4-5-20250929", 1100, True),
        ("claude-sonnet-4-5", 900, False),
        ("claude-opus-5", 600, True),
        ("us.anthropic.claude-3-5-haiku-20241022-v1:0", 1100, False),
        ("anthropic/claude-haiku-4.5", 2100, False),
        ("claude-opus-4-20250514", 1100, True),
    ],
)
def test_each_of_anthropics_models_has_its_minimum(explain, model, tokens, hits):
    result = explain(vendor_log(2, model=model, system=[block(tokens, 0, MARK)]))
    assert (cached(result) >= tokens, kinds(result)) == (hits, [] if hits else ["under_minimum"])


def test_an_entry_is_found_20_positions_back_and_a_run_of_results_is_one(explain):
    def texts(count):
        return lambda call: [block(3, (call, at)) for at in range(count)]

    def results(call):
        return [
            {"type": "tool_result", "tool_use_id": "a", "content": text(3, (call, at))} for at in range(30)
        ]

    assert [cached(explain(growing(texts(count)))) > 2200 for count in (19, 20)] == [True, False]
    history = growing(results)
    for record in history:  # A message's results go before its texts.
        first, *rest = record["messages"][0]["content"]
        record["messages"] = [{"role": "user", "content": part} for part in ([first], rest) if part]
    assert cached(explain(history)) > 2200


def test_making_the_advised_marks_gives_what_was_promised(explain):
    def added(call):
        return [block(3, (call, at)) for at in range(45)]

    (finding,) = explain(growing(added), prices=PRICES)["findings"]
    assert "lookback" in finding["summary"]
    assert [detail.partition(" of messages")[0] for detail in finding["details"]] == [
        "content block 41 from the end",
        "content block 21 from the end",
        "the last content block",
    ]
    fixed = explain(growing(added, marks=(-41, -21, -1)), prices=PRICES)
    assert (fixed["engine_hit_rate"], fixed["cost"]) == (
        finding["hit_rate_if_fixed"],
        finding["cost_if_fixed"],
    )


def test_a_wait_of_ten_minutes_needs_an_hours_entry_which_costs_more_to_write(explain):
    short, long, bare = (
        explain(vendor_log(6, 600, system=[block(2000, 0, control)]), prices=PRICES)
        for control in (MARK, HOUR, None)
    )
    prefix, rest = cached(long) / 5, long["prompt_tokens"] - cached(long) * 6 / 5
    assert (cached(short), kinds(short), kinds(long)) == (0, ["expired_cache"], [])
    assert short["cost"] == pytest.approx(6 * 1.25 * prefix + rest)
    assert long["cost"] == pytest.approx((2 + 5 * 0.1) * prefix + rest)
    assert short["cost_after_all_fixes"] == bare["cost_after_all_fixes"] == long["cost"]
    assert '"ttl": "1h"' in short["findings"][0]["fix"]
    assert bare["findings"][0]["details"] == [
        'the last block of system: "cache_control": {"type": "ephemeral", "ttl": "1h"}'
    ]


def test_a_mark_on_the_request_goes_on_its_last_block_and_one_that_never_pays_is_to_be_removed(explain):
    records = vendor_log(3, system=text(1100, 0), cache_control=MARK)
    assert (cached(explain(records)), cached(explain([records[0]] * 2)) > 1100) == (0, True)
    (finding,) = explain(vendor_log(3, own=1100, cache_control=MARK))["findings"]
    assert finding["fix"] == "remove the breakpoints"


def test_shared_text_that_ends_inside_a_block_is_to_be_split_off(explain):
    def log(blocks):
        return [one | {"system": blocks(text(9, n))} for n, one in enumerate(vendor_log(4))]

    whole = explain(
        log(lambda own: [{"type": "text", "text": f"{text(1100, 0)} {own}", "cache_control": MARK}])
    )
    split = explain(log(lambda own: [block(1100, 0, MARK), {"type": "text", "text": own}]))
    (finding,) = whole["findings"]
    assert finding["details"][0].startswith("the first 1,10")
    assert "of system[0], as a block of their own" in finding["details"][0]
    assert (cached(whole), finding["tokens_lost"]) == (0, pytest.approx(cached(split), abs=6))


@pytest.mark.parametrize(("control", "found"), [(HOUR, ["breakpoints"]), (None, [])])
def test_waits_past_the_longest_life_are_lost_to_expiry_and_not_to_the_rules(explain, control, found):
    result = explain(vendor_log(4, 7200, system=[block(1100, 0, control)]))
    assert kinds(result) == [*found, "expired_cache"]
    assert result["tokens_by_cause"]["expired_cache"] == pytest.approx(3 * 1100, abs=9)


def test_an_hours_entry_for_short_waits_is_named_as_waste(explain):
    (finding,) = explain(vendor_log(4, system=[block(1100, 0, HOUR)]))["findings"]
    assert ("long life" in finding["summary"], '"5m"' in finding["details"][0]) == (True, True)


def test_search_results_and_documents_of_blocks_are_read_as_text(explain):
    found = {"type": "search_result", "source": "a", "title": "b", "content": [block(600, 0)]}
    document = {"type": "document", "source": {"type": "content", "content": [block(600, 1)]}}
    messages = [{"role": "user", "content": [found, document | {"cache_control": MARK}]}]
    assert cached(explain([{"model": "claude-sonnet-4-5", "messages": messages}] * 2)) > 1200


def test_the_model_and_the_hits_may_be_in_the_response_alone(explain):
    response = {"model": "a.gguf", "usage": {"prompt_tokens": 100}, "timings": {"cache_n": 40}}
    result = explain([{"request": {"prompt": text(100, 0)}, "response": response}])
    assert (result["engine"], result["logged_hit_rate"]) == ("llama_cpp", pytest.approx(0.4))


def test_a_changed_tool_choice_spoils_the_messages_alone(explain):
    request = vendor_log(1, own=600, system=[block(1100, 0, MARK)], cache_control=MARK)[0]
    result = explain([request, request | {"tool_choice": {"type": "any"}}])
    assert (1100 <= cached(result) < 1110, kinds(result)) == (True, ["varying_settings"])
    assert cached(explain([request, request | {"tool_choice": {"type": "auto"}}])) > 1700


def test_hits_without_marks_mean_that_the_log_left_the_marks_out(explain):
    usages = [{"input_tokens": 20, "cache_read_input_tokens": read} for read in (0, 1100)]
    records = [
        one | {"usage": usage} for one, usage in zip(vendor_log(2, system=text(1100, 0)), usages, strict=True)
    ]
    assert cached(explain(records)) > 1100


def test_an_image_counts_by_its_pixels_and_another_one_parts_the_prompts(explain):
    def asking(colour):
        Image.new("RGB", (600, 500), colour).save(file := io.BytesIO(), "png")
        source = {"type": "base64", "data": base64.b64encode(file.getvalue()).decode()}
        return {
            "messages": [{"role": "user", "content": [{"type": "image", "source": source}]}],
            "model": "gpt-4o",
        }

    same, other = (explain([asking("red"), asking(colour)]) for colour in ("red", "blue"))
    assert same["prompt_tokens"] == pytest.approx(2 * 400, abs=8)
    assert (same["optimal_hit_rate"] > 0.49, other["optimal_hit_rate"] < 0.01) == (True, True)


@pytest.mark.parametrize(
    ("settings", "wait_s", "hits"),
    [
        ({"model": "gpt-4o"}, 60, 1152),
        ({"model": "gpt-5"}, 1200, 0),
        ({"model": "gpt-5", "prompt_cache_retention": "24h"}, 1200, 1152),
        ({"model": "gpt-5.5"}, 1200, 1152),
        ({"model": "gpt-5.6"}, 60, 0),
        ({"model": "org/open"}, 9999, pytest.approx(1208, abs=4)),
        ({"model": "org/open", "cache_salt": "a"}, 60, 1200),
    ],
)
def test_steps_and_lives_of_automatic_caches(explain, settings, wait_s, hits):
    assert cached(explain(vendor_log(2, wait_s, system=text(1200, 0), **settings))) == hits


def test_openais_later_models_take_breakpoints_and_keep_them_for_half_an_hour(explain):
    system = [block(1200, 0, {"mode": "explicit"}, "prompt_cache_breakpoint")]
    hits = [cached(explain(vendor_log(2, wait_s, model="gpt-5.6", system=system))) for wait_s in (1700, 1900)]
    assert hits == [pytest.approx(1201, abs=1), 0]


def test_llama_cpp_overwrites_a_slot_that_mostly_matches_and_saves_one_that_does_not(explain):
    def hits(shared):
        prompts = [f"{text(shared, 0)} {text(100, chat)}" for chat in ("a", "b", "a")]
        return cached(explain([{"prompt": one, "cache_prompt": True} for one in prompts]))

    assert [hits(300), hits(50)] == [pytest.approx(600, abs=3), pytest.approx(50 + 150, abs=3)]


def test_each_model_of_a_log_meets_its_own_vendors_cache(explain):
    records = [*vendor_log(2, system=text(1200, 0)), *vendor_log(2, system=text(1200, 0), model="gpt-4o")]
    result = explain(records)
    assert (result["engine"], cached(result)) == ("anthropic, openai", 1152)
    assert "(on claude-sonnet-4-5)" in result["findings"][0]["summary"]


def test_salts_that_keep_a_few_tenants_apart_are_no_finding(explain):
    def salted(tenants):
        records = vendor_log(12, system=text(400, 0), model="m")
        return kinds(explain([one | {"cache_salt": str(n % tenants)} for n, one in enumerate(records)]))

    assert [salted(3), salted(6), salted(12)] == [[], [], ["varying_salt"]]


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "gpt-4o", "gpt-5.6", "org/open", "a.gguf"])
def test_twenty_points_between_any_two_rates_make_a_finding(explain, model):
    for rng in map(random.Random, range(3)):
        shared, share = rng.choice([200, 1100]), rng.random()
        usage = {
            "prompt_tokens": shared + 20,
            "prompt_tokens_details": {"cached_tokens": int(share * shared)},
        }
        system = [block(shared, 0, rng.choice([MARK, None]))]
        result = explain(vendor_log(6, rng.choice([9, 9000]), model=model, system=system, usage=usage))
        rates = [result[f"{name}_hit_rate"] for name in ("optimal", "engine", "logged")]
        assert result["findings"] or max(rates) - min(rates) <= 0.2


def test_a_single_break_in_a_history_is_a_finding(explain):
    hashes = [range(40), range(50), [*range(10), *range(100, 150)], [*range(10), *range(100, 160)]]
    records = [{"hash_ids": list(one), "block_size": 64, "conversation_id": 1} for one in hashes]
    (finding,) = explain(records)["findings"]
    assert (finding["kind"], finding["tokens_lost"], finding["line"]) == ("broken_prefix", 40 * 64, 3)


def test_a_window_costs_vllm_the_first_branch_and_sglang_nothing(explain):
    caches, records = (FullCache(1, 8), WindowCache(1, 8, 128)), vendor_log(3, own=100, system=text(320, 0))
    hits = [cached(explain(records, engine=EngineChoice(name, caches=caches))) for name in ("vllm", "sglang")]
    assert hits == [320, pytest.approx(2 * 328, abs=6)]


@pytest.mark.slow
def test_a_hybrid_model_resumes_where_our_engine_does(tmp_path):
    checkpoint, rng = Checkpoint(str(write_qwen3_5(tmp_path))), random.Random(0)
    prompts = [words(rng, 30)]
    for _ in range(12):  # Each goes on from an earlier one, or parts from it.
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.choice([60, len(earlier) - 5, len(earlier)])] + " " + words(rng, 10))
    explanation = Explanation(
        Tokenizer(checkpoint), (), EngineChoice(caches=ModelConfig.of(checkpoint).caches)
    )
    explanation.read([Request(line, prompt) for line, prompt in enumerate(prompts)])
    with sgl.Engine(tmp_path) as engine:
        counted = sum(
            engine.generate(one, {"max_new_tokens": 1})["meta_info"]["cached_tokens"] for one in prompts
        )
    result = explanation.result()
    assert cached(result) == counted < result["optimal_hit_rate"] * result["prompt_tokens"]
