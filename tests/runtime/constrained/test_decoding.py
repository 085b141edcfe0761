import re
import threading
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, SamplingParams
from sglang_repro.runtime.constrained import compiler
from tests.support.engines import assert_nothing_held
from tests.support.patterns import patterns

WAYS = ("append", "retokenize")
FORM = r"The answer is (yes|no), and then the [a-z]{1,5} sleeps [0-9]{1,2} times\."


def under(regex, limit=64, **settings):
    return {"regex": regex, "max_new_tokens": limit, "temperature": 0, **settings}


def essence(result):
    meta = result["meta_info"]
    return (
        result["text"],
        result["output_ids"],
        meta["prompt_tokens"],
        meta["completion_tokens"],
        meta["finish_reason"],
    )


@pytest.fixture(scope="module", params=WAYS)
def engines(request, either_model):
    """With jumps; without; and with jumps in a pool so small that requests are preempted."""
    variants = ({}, {"jump_forward": False}, {"kv_tokens": 84, "step_tokens": 24})
    with ExitStack() as stack:
        three = [
            stack.enter_context(sgl.Engine(either_model, jump_tokens=request.param, **v)) for v in variants
        ]
        for other in three[1:]:  # So that each pattern is compiled once.
            other.inputs.decoding.compiler.compile = three[0].inputs.decoding.compiler.compile
        yield three


@settings(max_examples=12)
@given(parts=st.lists(patterns, min_size=2, max_size=2), limit=st.integers(1, 48))
def test_outputs_match_and_jumping_changes_no_token_count_or_limit(engines, parts, limit):
    regex = f"{parts[0]} the dog{parts[1]}"
    sampling = [under(regex, limit, temperature=1, seed=seed) for seed in range(6)]
    jumped, stepped, cramped = (engine.generate(["The fox"] * 6, sampling) for engine in engines)
    assert list(map(essence, jumped)) == list(map(essence, stepped)) == list(map(essence, cramped))
    for text, ids, _, count, reason in map(essence, jumped):
        assert len(ids) == count <= limit
        assert re.fullmatch(regex, text) if reason["type"] == "stop" else count == limit


def test_preemption_in_the_middle_of_jumps(engines):
    sampling = [under(f"(?:[a-z ][0-9]){{14}}{FORM}", 76, temperature=1, seed=seed) for seed in range(6)]
    roomy, _, cramped = engines
    before = cramped.stats()["preemptions"]
    expected = roomy.generate(["Say:"] * 6, sampling)
    assert list(map(essence, cramped.generate(["Say:"] * 6, sampling))) == list(map(essence, expected))
    assert cramped.stats()["preemptions"] > before
    assert_nothing_held(cramped)


def test_forced_text_takes_no_pass_of_its_own(engines):
    def work(engine):
        before = engine.stats()
        meta = engine.generate("Say:", under(FORM), return_logprob=True)["meta_info"]
        return meta, {name: count - before[name] for name, count in engine.stats().items()}

    (meta, jumping), (_, stepping) = map(work, engines[:2])
    assert jumping["forward_passes"] + jumping["jumped_tokens"] == meta["completion_tokens"]
    assert (stepping["forward_passes"] >= meta["completion_tokens"] - 2, stepping["jumped_tokens"]) == (
        True,
        0,
    )
    assert 2 * jumping["forward_passes"] <= stepping["forward_passes"]


@pytest.mark.parametrize("regex", ["颜色:(红|绿)色", "(红|纯)(色|艳){3}", " The end", r"a<s></s>▁b"])
def test_whole_characters_and_exact_text_with_either_tokenizer(engines, regex):
    updates = [update["text"] for update in engines[0].generate("Colour:", under(regex), stream=True)]
    assert re.fullmatch(regex, updates[-1])
    assert all(updates[-1].startswith(text) for text in updates)
    assert "\ufffd" not in engines[0].generate("Colour:", under(regex, 2))["text"]


def test_the_model_goes_on_from_the_tokens_that_it_reports(engines):
    """After a rewrite, stale KV would change the next log-probabilities."""
    engine = engines[0]
    prompt = engine.tokenizer.encode("Say:")
    for seed in range(5):
        regex = r"[a-z]{3}he (dog|fox) sleeps [\s\S]"
        result = engine.generate("Say:", under(regex, temperature=1, seed=seed), return_logprob=True)
        ids = result["output_ids"]
        warm = engine.generate(
            input_ids=prompt + ids,
            sampling_params={"max_new_tokens": 1, "temperature": 0},
            return_logprob=True,
        )
        engine.flush_cache()
        cold = engine.generate(
            input_ids=prompt + ids,
            sampling_params={"max_new_tokens": 1, "temperature": 0},
            return_logprob=True,
        )
        assert warm["meta_info"]["cached_tokens"] > len(prompt)
        (ours,), (theirs,) = (one["meta_info"]["output_token_logprobs"] for one in (warm, cold))
        assert ours[0] == pytest.approx(theirs[0], abs=1e-4)


def test_retokenising_gives_the_tokenizers_own_tokens_for_all_the_text(tiny_model):
    with sgl.Engine(tiny_model, jump_tokens="retokenize") as engine:
        results = engine.generate(["Say:"] * 8, [under(FORM, temperature=1, seed=seed) for seed in range(8)])
        assert all(result["output_ids"] == engine.tokenizer.encode(result["text"]) for result in results)


@pytest.mark.parametrize(
    "regex", [r'\{"n" ?: ?\d+\}', r'\{"n" ?: ?\d+\}(x{5000})?'], ids=["automaton", "llguidance"]
)
def test_a_quote_that_a_longer_token_could_span_is_not_forced(smollm2, regex):
    meta = smollm2.generate('{"m": 1}\n', under(regex), return_logprob=True)["meta_info"]
    tokens = list(
        zip([text for *_, text in meta["output_token_logprobs"]], meta["output_token_forced"], strict=True)
    )
    assert tokens[:3] == [('{"', True), ("n", True), ('":', False)]


def test_usage_counts_forced_tokens_as_output_streamed_or_not(smollm2):
    prompt, sampling = "Some digits for you to read", under("[0-9]{4}123456789012[0-9]{4}")
    *_, streamed = smollm2.generate(prompt, sampling, stream=True)
    for result in (smollm2.generate(prompt, sampling, return_logprob=True), streamed):
        assert (result["meta_info"]["prompt_tokens"], result["meta_info"]["completion_tokens"]) == (6, 20)
    assert (
        sum(smollm2.generate(prompt, sampling, return_logprob=True)["meta_info"]["output_token_forced"]) == 12
    )


def test_streamed_logprobs_are_one_for_each_token_and_never_taken_back(engines):
    seen = []
    request = GenerateRequest(
        "Say:", SamplingParams(32, 0, regex=r"id=[0-9];ok=(y|n)"), logprobs=True, alternatives=3
    )
    last = engines[0].submit_generate(request, seen.append).result()
    assert seen
    for update in seen:
        assert update.output_logprobs == last.output_logprobs[: len(update.output_ids)]
        assert last.text.startswith(update.text)
    assert tuple(entry.token for entry in last.output_logprobs) == last.output_ids
    assert "".join(entry.text for entry in last.output_logprobs) == last.text
    assert "".join(entry.text for entry in last.output_logprobs if not entry.forced).strip("0123456789") in (
        "y",
        "n",
    )


def test_a_limit_counts_forced_and_drawn_tokens_together(smollm2):
    for regex in (r"([a-z ]*\n){4}x{20}", "one two three four five six seven"):
        meta = smollm2.generate("A poem:\n", under(regex, 6))["meta_info"]
        assert (meta["completion_tokens"], meta["finish_reason"]["type"]) == (6, "length")
    meta = smollm2.generate("Roses are red, violets are blue, and", under(r"([a-z ]*\n){4}", 6))["meta_info"]
    assert (meta["completion_tokens"], meta["finish_reason"]["type"]) == (6, "length")


def test_a_stop_string_cannot_cut_an_output_short_of_a_match(tiny_engine):
    assert tiny_engine.generate("Say:", under("a b( c)+", stop=" ", ignore_eos=True))["text"] == "a b c"


def test_dtypes_on_real_weights(smollm2):
    @sgl.function
    def facts(s):
        s += (
            "Counting: 9, 10, 11, "
            + sgl.gen("next", dtype=int)
            + ". Pi is about "
            + sgl.gen("pi", dtype=float)
        )
        s += (
            ". In Python, 1 == 1 is "
            + sgl.gen("equal", dtype=bool)
            + ". The word is "
            + sgl.gen_string("word")
        )

    state = facts.run(backend=smollm2, temperature=0)
    assert (int(state["next"]), round(float(state["pi"]), 2)) == (12, 3.14)
    assert state["equal"] in ("True", "False")
    assert re.fullmatch('"[^"]*"', state["word"])


@pytest.mark.parametrize(
    ("regex", "cause"),
    [
        ("(?!no)[a-z]{2}", "lookahead"),
        (r"(a)\1", "backreference"),
        (r"\bword", "word boundary"),
        ("a^b", "anchor"),
        ("a++", "possessive"),
        ("(a", "not valid: missing \\)"),
        (r"[^\s\S]", "no text can match"),
        ("a" * 16_385, "the limit is 16384"),
        ("(x{1000}){1000}", "requires over 65536"),
        ("b|" + "x{60000}" * 2, "requires over 65536"),
        (r"\w" * 200, "too many Unicode classes"),
        ("(" * 2000 + ")" * 2000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_names_the_cause_and_runs_nothing(tiny_engine, regex, cause):
    with pytest.raises(ValueError, match=cause):
        tiny_engine.generate(["a", "b"], [under("a"), under(regex)], stream=True)
    with pytest.raises(ValueError, match=cause):
        tiny_engine.submit_generate(GenerateRequest("a", SamplingParams(regex=regex))).result()
    assert tiny_engine.stats()["forward_passes"] == 0


@pytest.mark.parametrize("regex", ["[ab]*a[ab]{24}", r'("[^"]{0,100}",){10}', r"\w{3,40}"])
def test_patterns_with_huge_automata_are_compiled_lazily(tiny_engine, regex, monkeypatch):
    monkeypatch.setattr(compiler.Worker.run, "__defaults__", (0.2,))  # It gives up on the automaton sooner.
    results = tiny_engine.generate(
        ["a"] * 4, [under(regex, 3000, temperature=1, seed=seed) for seed in range(4)]
    )
    finished = [
        result["text"] for result in results if result["meta_info"]["finish_reason"]["type"] == "stop"
    ]
    assert finished
    assert all(re.fullmatch(regex, text) for text in finished)


def test_others_go_on_while_a_pattern_compiles_and_its_request_can_be_cancelled(tiny_engine, monkeypatch):
    release, build = threading.Event(), compiler.AutomatonMachine
    monkeypatch.setattr(compiler, "AutomatonMachine", lambda *args: release.wait(60) and build(*args))
    kept, dropped = (
        tiny_engine.submit_generate(GenerateRequest("a", SamplingParams(regex="b|c"))) for _ in "12"
    )
    assert tiny_engine.generate("The fox", {"max_new_tokens": 2})["output_ids"]
    assert dropped.cancel()
    release.set()
    assert kept.result().text in "bc"
    assert_nothing_held(tiny_engine)


@pytest.mark.parametrize(("fsm_cache", "built"), [(True, "abca"), (False, "aabca")])
def test_the_machine_cache_is_bounded_and_can_be_turned_off(tiny_model, monkeypatch, fsm_cache, built):
    seen, build = [], compiler.AutomatonMachine
    monkeypatch.setattr(
        compiler, "AutomatonMachine", lambda regex, *rest: seen.append(regex) or build(regex, *rest)
    )
    monkeypatch.setattr(compiler, "KEPT_MACHINES", 2)
    with sgl.Engine(tiny_model, fsm_cache=fsm_cache) as engine:
        assert [engine.generate("x", under(regex))["text"] for regex in "aabca"] == list("aabca")
    assert "".join(seen) == built
