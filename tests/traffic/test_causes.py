"""Each cause is named, and its promise is held against a log that never had it."""

import copy
import random
from dataclasses import replace

import pytest

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.traffic.engines.choice import EngineChoice
from sglang_repro.traffic.layout.prompts import PromptEncoder
from sglang_repro.traffic.layout.synthetic_text import words
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.report.explanation import Explanation
from sglang_repro.traffic.report.prices import INPUT, READ, Prices
from sglang_repro.traffic.requests import Request, parsed_tool
from tests.support.checkpoints import sentencepiece_tokenizer, write_checkpoint
from tests.support.logs import agent_log, chat_log, weka_trace, write_log


def of_role(record, role):
    return [message for message in record["messages"] if message["role"] == role]


def sliding_window(record, _):
    del record["messages"][1:-4]


def trimmed_tool_output(record, _):
    for message in of_role(record, "tool")[:-2]:
        message["content"] = "[trimmed]"


def stripped_reasoning(record, _):
    for message in of_role(record, "assistant")[:-1]:
        message["content"] = ""


def varying_tools(record, rng):
    record["tools"] = [tool for tool in record["tools"] if rng.random() < 0.8]


def reordered_tools(record, rng):
    rng.shuffle(record["tools"])


def timestamp(record, rng):
    record["messages"][0]["content"] = (
        f"{rng.randrange(10, 24)}:{rng.randrange(10, 60)} " + record["messages"][0]["content"]
    )


def as_text(record, _):
    del record["tools"]
    record["prompt"] = "".join(f"{one['role']}: {one['content']}\n" for one in record.pop("messages"))


@pytest.mark.parametrize(
    "faults",
    [
        [sliding_window],
        [trimmed_tool_output],
        [stripped_reasoning],
        [varying_tools],
        [timestamp, reordered_tools],
        [trimmed_tool_output, sliding_window, varying_tools],
    ],
    ids=lambda faults: "+".join(fault.__name__ for fault in faults),
)
def test_every_link_of_the_chain_promises_what_making_the_fixes_gives(explain, faults):
    def trimmed_early(record, _):  # So that it happens inside the window.
        for message in of_role(record, "tool")[:-1]:
            message["content"] = "[trimmed]"

    left = {fault.__name__: fault for fault in faults}
    if len(faults) == 3:
        left["trimmed_tool_output"] = trimmed_early
    result = explain(agent_log(*left.values()))
    assert sorted(finding["kind"] for finding in result["findings"]) == sorted(left)
    for finding in result["findings"]:
        del left[finding["kind"]]
        real = explain(agent_log(*left.values()))
        assert finding["hit_rate_if_fixed"] == pytest.approx(real["optimal_hit_rate"], abs=0.02)
    assert (real["findings"], result["hit_rate_after_all_fixes"]) == ([], finding["hit_rate_if_fixed"])


def test_a_window_is_found_in_plain_text_too(explain):
    (finding,) = explain(agent_log(sliding_window, as_text))["findings"]
    real = explain(agent_log(as_text))["optimal_hit_rate"]
    assert (finding["kind"], finding["hit_rate_if_fixed"]) == (
        "sliding_window",
        pytest.approx(real, abs=0.02),
    )


@pytest.mark.parametrize(
    ("layout", "pool", "kind"),
    [
        ("[{0}] {1}\n", 9, "reordered_passages"),
        ("<doc {0}>\n{1}\n</doc>\n", 9, "reordered_passages"),
        ("{1} ", 5, "reordered_text"),
    ],
)
def test_sorting_passages_gives_what_is_promised(explain, layout, pool, kind):
    rng = random.Random(0)
    passages = [words(rng, 40) for _ in range(pool)]
    asked = [(rng.sample(passages, 5), words(rng, 8)) for _ in range(30)]

    def log(arrange):
        texts = (
            ("".join(layout.format(*one) for one in enumerate(arrange(found), 1)), q) for found, q in asked
        )
        return [{"prompt": f"Read these.\n{text}Question: {question}"} for text, question in texts]

    (finding,) = explain(log(list))["findings"]
    real = explain(log(sorted))["optimal_hit_rate"]
    assert (finding["kind"], finding["hit_rate_if_fixed"]) == (kind, pytest.approx(real, abs=0.02))


def test_a_wait_past_the_caches_life_costs_its_prefix_unless_the_log_shows_a_hit(explain):
    result = explain([weka_trace()], prices=Prices({INPUT: 3e-6, READ: 1e-6}))
    (finding,) = result["findings"]
    assert (finding["kind"], finding["tokens_lost"], finding["requests"]) == ("expired_cache", 256, 1)
    assert finding["money_saved"] == pytest.approx(256 * 2 / 1e6)
    assert not explain([weka_trace()], engine=EngineChoice(ttl_s=500))["findings"]

    def slow(cached):
        usage = {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": cached}}
        return [
            one | {"timestamp": 600 * n, "usage": usage} for n, one in enumerate(agent_log(conversations=1))
        ]

    kinds = [[one["kind"] for one in explain(slow(cached))["findings"]] for cached in (0, 900)]
    assert kinds == [["expired_cache"], ["logged_hits_high"]]


def test_caches_are_counted_apart(explain):
    assert explain([weka_trace()] * 2)["optimal_hit_rate"] == explain([weka_trace()])["optimal_hit_rate"]
    for key in ("model", "cache_salt"):
        hits = [
            explain([{"prompt": " day" * 10, key: one} for one in two])["optimal_hit_rate"]
            for two in ("aa", "ab")
        ]
        assert hits == [9 / 20, 0]


@pytest.mark.parametrize("has_spaces_in_tokens", [False, True])
def test_text_that_is_tokenised_apart_gives_the_tokens_of_the_whole(
    tmp_path, tokenizer, has_spaces_in_tokens
):
    if has_spaces_in_tokens:
        tokenizer = Tokenizer(
            Checkpoint(str(write_checkpoint(tmp_path, make_tokenizer=sentencepiece_tokenizer)))
        )
    rng = random.Random(0)
    odd = "".join(rng.choices([" the", " Dog", " ", "\n", ".", ",", "'s", "7", "é", "^", "_", "\t"], k=3000))
    (prompt,) = PromptEncoder(tokenizer).prompts([Request(1, odd)])
    assert prompt.tokens.tolist() == tokenizer.encode(odd)
    for request, tokens, _ in PromptEncoder(tokenizer).prompts(
        Trace(write_log(tmp_path / "log", agent_log()))
    ):
        text = tokenizer.chat_template.render(
            request.messages, True, tools=list(map(parsed_tool, request.tools))
        )
        assert tokens.tolist() == tokenizer.encode(text)


def test_a_request_that_the_template_refuses_is_odd(tmp_path, tokenizer):
    strict, template = copy.copy(tokenizer), tokenizer.chat_template
    guard = "{% if messages[0].role == 'assistant' %}{{ raise_exception('a user goes first') }}{% endif %}"
    strict.chat_template = replace(template, source=guard + template.source)
    sound, odd = chat_log("reordered_tools", 4), [{"messages": [{"role": "assistant", "content": "Hi"}]}]

    def explained(records):
        trace, explanation = Trace(write_log(tmp_path / "log", records)), Explanation(strict)
        explanation.read(trace, trace.summary)
        return explanation.result()["hit_rate_after_all_fixes"], trace.summary.odd.total()

    assert explained(odd + sound) == (explained(sound)[0], 1)
    with pytest.raises(ValueError, match=r"line 1: .*a user goes first"):
        explained(odd * 2 + sound)
