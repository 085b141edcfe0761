"""Spliced KV, against Transformers with a mask that hides the branches from each other."""

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, Origin, SamplingParams, ScoreRequest, Splice, Unsupported
from tests.support.checkpoints import load_transformers, write_checkpoint
from tests.support.engines import assert_nothing_held, greedy

STEM, BRANCHES, END = (
    "The quick brown fox",
    [" jumps over the dog", " sleeps and then", " is there"],
    " Answer:",
)
JOINED = STEM + "".join(BRANCHES) + END
SPLICES = tuple(Splice(len(STEM), at := JOINED.index(one), at + len(one)) for one in BRANCHES[1:])
SAMPLING = SamplingParams.from_dict(greedy(1))


def ask(engine, prompt, **fields):
    return engine.submit_generate(GenerateRequest(prompt, SAMPLING, logprobs=True, **fields)).result()


def write_branches(engine, **fields):
    for branch in BRANCHES:
        ask(engine, STEM + branch, **fields)


@torch.inference_mode()
def spliced_logprobs(judge):
    """A branch sees a copy of the stem right before it. The end sees the stem and all branches."""
    stem, *branches, end = (judge.tokenizer.encode(text) for text in (STEM, *BRANCHES, END))
    rows, at = [], len(stem)  # Each is a token, its position, its branch, and whether the end sees it.
    for number, branch in enumerate(branches):
        rows += [
            (token, at - len(stem) + place, number, number == 0 or place >= len(stem))
            for place, token in enumerate(stem + branch)
        ]
        at += len(branch)
    rows += [(token, at + place, -1, True) for place, token in enumerate(end)]
    tokens, positions, branch, is_seen = map(torch.tensor, zip(*rows, strict=True))
    sees = ((branch[:, None] == branch) | ((branch[:, None] == -1) & is_seen)).tril()
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
    output = judge.model(tokens[None], attention_mask=mask, position_ids=positions[None])
    return output.logits[0, -1].log_softmax(-1)


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 1024}
ONE_WINDOW = {"family": "qwen2", "use_sliding_window": True, "sliding_window": 99, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {}),
        ({"rope_parameters": YARN}, {"kernels": "reference", "step_tokens": 3}),
        (ONE_WINDOW, {}),
        pytest.param({}, {"tp": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_branches_kv_is_moved_and_never_serves_an_exact_match(changes, settings, tmp_path):
    judge = load_transformers(write_checkpoint(tmp_path, **changes))
    expected, exact = spliced_logprobs(judge), judge.logprobs(judge.tokenizer.encode(JOINED), 1)[0]
    with sgl.Engine(tmp_path, **settings) as engine:
        write_branches(engine)
        before = engine.stats()["computed_tokens"]
        (entry,) = ask(engine, JOINED, splices=SPLICES).output_logprobs
        assert engine.stats()["computed_tokens"] - before <= len(judge.tokenizer.encode(END)) + 1
        assert entry.logprob == pytest.approx(float(expected[entry.token]), abs=1e-3)
        assert entry.logprob != pytest.approx(float(exact[entry.token]), abs=1e-2)

        scores = engine.submit_score(ScoreRequest(JOINED, (" yes", " no"), splices=SPLICES)).result()
        entry = scores.options[0].logprobs[0]
        assert entry.logprob == pytest.approx(float(expected[entry.token]), abs=1e-3)

        plain = ask(engine, JOINED)
        assert plain.usage.cached_tokens == len(judge.tokenizer.encode(STEM + BRANCHES[0]))
        assert plain.output_logprobs[0].logprob == pytest.approx(float(exact.max()), abs=1e-3)
        assert_nothing_held(engine)


def test_branches_that_are_gone_or_anothers_are_computed(tiny_engine):
    write_branches(tiny_engine, origin=Origin(cache_salt="another"))
    spliced, plain = ask(tiny_engine, JOINED, splices=SPLICES), ask(tiny_engine, JOINED)
    assert tiny_engine.stats()["spliced_tokens"] == 0
    assert spliced.output_logprobs[0].logprob == pytest.approx(plain.output_logprobs[0].logprob, abs=1e-4)
    ask(tiny_engine, JOINED, splices=SPLICES, origin=Origin(cache_salt="another"))
    assert tiny_engine.stats()["spliced_tokens"] == len(tiny_engine.tokenizer.encode("".join(BRANCHES[1:])))


def test_a_token_across_a_seam_is_computed_and_a_second_join_builds_on_the_first(tiny_engine):
    stem, first, second = "Question: ", "th", "e answer is there th"
    ask(tiny_engine, stem + second)
    joined = stem + first + second + "e"
    splices = (Splice(len(stem), len(stem + first), len(joined) - 1),)
    ask(tiny_engine, joined + " fox", splices=splices)
    moved = len(tiny_engine.tokenizer.encode(" answer is there"))
    assert tiny_engine.stats()["spliced_tokens"] == moved
    splices += (Splice(len(joined), len(joined + " dog"), len(joined + " dog fox")),)
    ask(tiny_engine, joined + " dog fox?", splices=splices)
    assert tiny_engine.stats()["spliced_tokens"] == moved + len(tiny_engine.tokenizer.encode(" fox"))


def test_refusals(tiny_engine, tmp_path):
    for splices in (SPLICES[::-1], (Splice(9, 3, 5),), (Splice(0, 3, 999),)):
        with pytest.raises(ValueError, match="Splice"):
            ask(tiny_engine, JOINED, splices=splices)
    with sgl.Engine(write_checkpoint(tmp_path, "gpt2")) as engine, pytest.raises(Unsupported, match="RoPE"):
        ask(engine, JOINED, splices=SPLICES)
