import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sglang_repro as sgl
from sglang_repro.protocol import REASONING_PARSERS, GenerateRequest, SamplingParams, SessionTurn
from sglang_repro.runtime.features.sessions import Sessions
from tests.support.checkpoints import byte_level_tokenizer, write_checkpoint
from tests.support.engines import assert_same_results, greedy

ANSWER = r'\{"n": [0-9]{2}\}'


@pytest.mark.parametrize(
    ("name", "prompt", "output", "parts"),
    [
        ("qwen3", "", "<think>\nHm.\n</think>\n\nYes ", ("Hm.", "Yes ")),
        ("qwen3", "", " Yes <think>", ("", " Yes <think>")),
        ("qwen3", "Q<think>\n", "Hm.</think>a</think>", ("Hm.", "a</think>")),
        ("qwen3", "", "<thi", ("", "<thi")),
        ("deepseek-r1", "", "Hm.</think>Yes", ("Hm.", "Yes")),
        ("deepseek-r1", "", "<think>cut </thi", ("cut </thi", "")),
        ("deepseek-r1", "<think></think>\n", "Yes", ("", "Yes")),
    ],
)
def test_parts(name, prompt, output, parts):
    assert REASONING_PARSERS[name].split(output, prompt=prompt) == parts


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", " ", "\n", "a"]), max_size=8).map("".join),
    st.sampled_from(["qwen3", "deepseek-r1"]),
)
def test_both_parts_only_grow(output, name):
    parser = REASONING_PARSERS[name]
    states = [parser.split(output[:end], is_final=False) for end in range(len(output) + 1)]
    for before, after in pairwise([*states, parser.split(output)]):
        assert all(map(str.startswith, after, before))


@pytest.fixture(scope="module", params=["add_tokens", "add_special_tokens"])
def thinker(request, tmp_path_factory):
    def with_tags():
        getattr(tokenizer := byte_level_tokenizer(), request.param)(["<think>", "</think>"])
        return tokenizer

    folder = write_checkpoint(tmp_path_factory.mktemp("thinker"), make_tokenizer=with_tags)
    with sgl.Engine(folder, reasoning_parser="qwen3", jump_tokens="retokenize", draft="lookup") as engine:
        yield engine, *engine.tokenizer.encode_piece("<think></think>")


def test_a_pattern_applies_once_the_thinking_ends(thinker):
    engine, start, end = thinker
    sampling = {"regex": ANSWER, "logit_bias": {end: 4, start: 1}, "seed": 0, "n": 24, "max_new_tokens": 300}
    results = engine.generate("Question:", sampling, return_logprob=True)
    assert all(re.fullmatch(ANSWER, one["text"]) for one in results)
    thought = [one for one in results if one["output_ids"][0] == start]
    assert 0 < len(thought) < len(results)
    assert all(not one["reasoning_content"] for one in results if one not in thought)
    for one in thought:
        ids = one["output_ids"]
        assert (
            one["reasoning_content"]
            == engine.tokenizer.decode(ids[1 : ids.index(end)], specials=True).strip()
        )
        assert len(one["meta_info"]["output_token_logprobs"]) == len(ids)
    closed = engine.generate("<think></think>\n", sampling | {"logit_bias": {start: 100}, "n": 1})
    assert re.fullmatch(ANSWER, closed["text"])
    assert start not in closed["output_ids"]


@pytest.mark.parametrize("regex", [None, ANSWER])
def test_streamed_parts_grow_to_the_whole(thinker, regex):
    engine, _, end = thinker
    sampling = {"regex": regex, "logit_bias": {end: 3}, "seed": 2, "max_new_tokens": 120, "ignore_eos": True}
    whole, updates = engine.generate("Question:<think>\n", sampling), []
    assert whole["text"]
    assert whole["reasoning_content"]
    request = GenerateRequest(
        "Question:<think>\n", SamplingParams.from_dict(sampling), reasoning_parser="qwen3"
    )
    last = engine.submit_generate(request, updates.append).result()
    assert (last.reasoning, last.text) == (whole["reasoning_content"], whole["text"])
    assert updates[3].reasoning
    for before, after in pairwise([*updates, last]):
        assert after.reasoning.startswith(before.reasoning)
        assert after.text.startswith(before.text)


def test_thinking_that_never_ends_runs_out_of_tokens(thinker):
    engine, _, end = thinker
    sampling = {"regex": ANSWER, "logit_bias": {end: -100, 2: 100}, "max_new_tokens": 9, "seed": 0}
    result = engine.generate("<think>", sampling)
    assert (result["text"], result["meta_info"]["finish_reason"]["type"]) == ("", "length")
    assert "reasoning_content" not in engine.generate("<think>", greedy(2), reasoning_parser=None)


@pytest.mark.parametrize(
    ("prompt", "written", "ending"),
    [
        ("Q<think>\n", "\n</think>\n\nYes", "</s>"),
        ("Q", "<think></think>", "</s>"),
        ("Q", "<think>Hm.</think>s", "</s>"),
        ("Q", "<think>Hm.</think> A", "\nAnswer:"),
        ("Q", "<think>Hm", "</s>"),
        ("Q", "<think>Hm", "</think>"),
        ("Q", "No </think> here", "</s>"),
    ],
)
def test_a_session_keeps_a_thought_as_it_was_written(thinker, prompt, written, ending):
    engine, sessions = thinker[0], Sessions(thinker[0].tokenizer, lambda: 0)
    turn = GenerateRequest(prompt, session=SessionTurn(sessions.open(None)), reasoning_parser="qwen3")
    turn = replace(turn, sampling=SamplingParams(stop=(ending,)))
    whole, reply = sessions.continued(turn, turn.session)
    request = engine.inputs.generate(whole)
    for token in engine.tokenizer.encode_piece(written + ending):
        request._append(token, None)
    reply.set_result(request.reply())
    assert sessions.continued(turn, turn.session)[0].prompt == prompt + written + prompt


def test_real_weights_that_spell_the_tags_in_several_tokens(smollm2):
    shots = "".join(f"Q: {n} + 1?\n<think>Add one to {n}.</think>{n + 1}\n\n" for n in (3, 7, 5))
    prompt, parsed = shots + "Q: 1 + 1?\n", {"reasoning_parser": "qwen3"}
    turn = {"session_params": {"id": smollm2.open_session()}}
    free = smollm2.generate(prompt, greedy(16, stop="\n"), **parsed, **turn)
    assert (free["reasoning_content"], free["text"].isdigit()) == ("Add one to 1.", True)
    bound = smollm2.generate(prompt, greedy(20, regex="two|three"), **parsed)
    assert bound["reasoning_content"] == "Add one to 1."
    assert bound["text"] in ("two", "three")
    whole = prompt + f"<think>Add one to 1.</think>{free['text']}\n\nQ:"
    assert_same_results(
        [smollm2.generate("\n\nQ:", greedy(1), return_logprob=True, **turn)],
        [smollm2.generate(whole, greedy(1), return_logprob=True)],
    )
