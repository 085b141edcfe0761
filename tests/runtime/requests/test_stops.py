"""Stop patterns, stop tokens and the least length, alone and with constraints and drafting."""

import re
from itertools import count

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.runtime.requests.stops import StopScanner, compile_stop
from tests.support.engines import greedy

PROMPT, EOS = "The quick brown fox", 2
NEGATIVE_LOOKAHEADS = [
    r"a(?!\d)",
    "a(?!b1)",
    "a(?! *1)",
    r"(.)(?!\1\1)b?",
    "a(?=.(?!ab))",
    "(?ix)A(?!B1) # Why",
]


@given(
    st.lists(st.text("ab1 ", max_size=3), max_size=10),
    st.sampled_from([r"ab+1", r"\d{2}", r"(?<=a )b", r"a.*?1", r"\bb1", r"^ab", r"a(?= 1)"]),
)
def test_a_pattern_stops_as_soon_as_the_text_so_far_has_it(pieces, pattern):
    scanner, text = StopScanner((), patterns=[compile_stop(pattern)]), ""
    for piece in pieces:
        scanner.add(piece)
        if found := re.search(pattern, text := text + piece):
            assert (scanner.text, scanner.matched) == (text[: found.start()], pattern)
            return
        assert scanner.matched is None
    scanner.finish()
    assert scanner.text == text


@given(
    st.lists(st.text("ab1 ", max_size=3), max_size=10),
    st.sampled_from([r"\bab\b", r"a\B", r"[(?!a]1\b", *NEGATIVE_LOOKAHEADS]),
)
@example(["a", "b", "1"], "a(?!b1)")
@example(["a", " ", " ", "1 a"], "a(?! *1)")
def test_a_pattern_that_looks_past_its_match_stops_where_it_would_in_the_whole_text(pieces, pattern):
    scanner, text = StopScanner((), patterns=[compile_stop(pattern)]), "".join(pieces)
    for piece in pieces:
        if scanner.matched is None:
            scanner.add(piece)
    scanner.finish()
    found = re.search(pattern, text)
    assert (scanner.text, scanner.matched) == ((text[: found.start()], pattern) if found else (text, None))


def test_stop_regex_and_min_new_tokens_on_real_weights(smollm2):
    counting = "1, 2, 3, 4, 5, 6, 7,"
    result = smollm2.generate(counting, greedy(20, stop_regex=r", \d\d"))
    assert (result["text"], result["meta_info"]["finish_reason"]["matched"]) == (" 8, 9", r", \d\d")
    assert smollm2.generate(counting, greedy(20, stop=",", min_tokens=3))["text"] == " 8, 9"
    ones = [greedy(limit, stop_regex=r" 1\b") for limit in (8, 9)]  # The 1 of 10 is the eighth token.
    ended, going_on = smollm2.generate([counting] * 2, ones)
    assert (ended["text"], ended["meta_info"]["finish_reason"]["matched"]) == (" 8, 9,", r" 1\b")
    assert going_on["text"] == " 8, 9, 10"


def test_a_stop_token_ends_the_output_but_not_before_min_new_tokens(tiny_engine):
    ids = tiny_engine.generate(PROMPT, greedy(8))["output_ids"]
    stopping = greedy(8, stop_token_ids=[token := ids[3]])
    result, at = tiny_engine.generate(PROMPT, stopping), ids.index(token)
    assert result["output_ids"] == ids[: at + 1]
    assert result["text"] == tiny_engine.tokenizer.decode(ids[:at])
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": token}
    assert token not in tiny_engine.generate(PROMPT, stopping | {"min_new_tokens": 8})["output_ids"]
    eager = {"temperature": 0, "logit_bias": {EOS: 100}, "min_new_tokens": 5}
    assert tiny_engine.generate(PROMPT, eager)["output_ids"].index(EOS) == 5


@pytest.mark.parametrize("regex", [None, "[a-z]+"])
def test_numpys_integers_are_stop_tokens_like_any(tiny_engine, regex):
    stops = [greedy(6, stop_token_ids=[kind(300)], min_tokens=2, regex=regex) for kind in (int, np.int64)]
    plain, ours = tiny_engine.generate([PROMPT] * 2, stops)
    assert ours["output_ids"] == plain["output_ids"]


@pytest.mark.parametrize("jump_forward", [True, False])
def test_a_constraint_outranks_them_all(tiny_model, jump_forward):
    with sgl.Engine(tiny_model, jump_forward=jump_forward) as engine:

        def text(regex, **settings):
            result = engine.generate(
                PROMPT, {"temperature": 0, "regex": regex, "max_new_tokens": 12} | settings
            )
            assert result["meta_info"]["finish_reason"]["type"] == "stop"
            return result["text"]

        (seven,) = engine.tokenizer.encode_piece("7")
        sevens = {"logit_bias": {seven: 50}}
        assert text("[7-9]{3,}", stop_token_ids=[seven], **sevens) == "777"
        assert text("[7-9]{3,}", stop_regex="[0-9]", **sevens) == "777"
        assert text("[7-9]+", min_new_tokens=4, logit_bias={seven: 50, EOS: 100}) == "7777"
        assert text("7[7-9]", min_new_tokens=9, **sevens) == "77"


def test_drafting_changes_no_output(tiny_model, tiny_engine):
    extras = [
        {"frequency_penalty": 0.3},
        {"repetition_penalty": 1.1, "presence_penalty": -0.5},
        {"min_new_tokens": 20, "ignore_eos": False, "logit_bias": {EOS: 100}},
        {"min_p": 0.3, "temperature": 1, "seed": 1, "regex": "[a-z ]*"},
    ]
    with sgl.Engine(tiny_model, draft="lookup") as engine:
        for settings in extras * 2:  # The second time, the tree guesses right.
            ours, plain = (one.generate(PROMPT, greedy(30, **settings)) for one in (engine, tiny_engine))
            assert ours["output_ids"] == plain["output_ids"]
        assert engine.stats()["accepted_tokens"] > 30


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"stop_regex": "("}, "not a regular expression"),
        ({"stop_regex": "a*"}, "matches the empty text"),
        ({"stop_regex": "(a{9999}){9999}"}, "multiply to over"),
        ({"stop_regex": "(?:" + "[ab]c" * 20 + "){99999}"}, "multiply to over"),
        ({"stop_regex": r"(?fi)[\w-]{2000}"}, "multiply to over"),
        ({"stop_regex": [f"a{{{count}}}" for count in range(4000, 4064)]}, "multiply to over"),
        ({"stop_regex": "(?x)a{9 9 9 9 9 9}"}, "multiply to over"),
        ({"stop_regex": "(?V1)" + "(" * 24 + "a" + ")+" * 24}, "multiply to over"),
        ({"stop_regex": [1]}, "stop_regex must be"),
        ({"stop_token_ids": [10**6]}, "in stop_token_ids is outside"),
        ({"stop_token_ids": 3}, "stop_token_ids must be a list"),
        ({"stop_token_ids": [-1]}, "at least 0"),
        ({"logit_bias": {"1000000": 1}}, "in logit_bias is outside"),
        ({"logit_bias": {"a": 1}}, "must map token ids"),
        ({"logit_bias": {1: float("nan")}}, "from -100 to 100"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "above max_new_tokens"),
        ({"min_p": 1.5}, "min_p must be"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
    ],
)
def test_bad_settings_are_named(shared_smollm2, settings, problem):
    with pytest.raises(ValueError, match=problem):
        shared_smollm2.generate(PROMPT, settings)


def test_many_short_searches_share_one_budget(monkeypatch):
    monkeypatch.setattr("time.thread_time", count(step=0.1).__next__)
    scanner = StopScanner((), patterns=[compile_stop(r"x+y")])
    scanner.add("a")
    with pytest.raises(ValueError, match="backtracks too much"):
        scanner.add("a")


def test_a_pattern_that_backtracks_fails_its_own_request(monkeypatch):
    monkeypatch.setattr("sglang_repro.runtime.requests.stops.SEARCH_S", 0.01)
    with pytest.raises(ValueError, match="backtracks too much"):
        StopScanner((), patterns=[compile_stop(r"(a|aa)+\1[bc]")]).add("a" * 5000 + "d")
