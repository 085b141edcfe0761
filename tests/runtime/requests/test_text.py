from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as TokenizerFile

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.protocol import GenerateRequest, SamplingParams
from sglang_repro.runtime.requests.detokenizer import Detokenizer
from sglang_repro.runtime.requests.stops import StopScanner
from sglang_repro.runtime.scheduling.schedule_batch import SamplerOutput
from tests.support.checkpoints import SMOLLM2, byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint

TEXTS = st.lists(st.sampled_from(["the", " ", " dog", "\n", "é", "颜色", "🙂", "</s>"]), min_size=1).map(
    "".join
)


@pytest.mark.parametrize(
    "tokenizer", [byte_level_tokenizer(), sentencepiece_tokenizer()], ids=["bytes", "pieces"]
)
@given(prompt=TEXTS, output=TEXTS)
def test_pieces_add_up_to_the_whole_and_split_no_character(tokenizer, prompt, output):
    prompt_ids = tokenizer.encode("The" + prompt).ids
    output_ids = tokenizer.encode(output, add_special_tokens=False).ids
    detokenizer = Detokenizer(tokenizer.decode, prompt_ids)
    pieces = [detokenizer.add(token) for token in output_ids]
    assert tokenizer.decode(prompt_ids) + "".join(pieces) == tokenizer.decode(prompt_ids + output_ids)
    assert "\ufffd" not in "".join(pieces)


def test_a_character_cut_off_at_the_end_is_not_lost_silently():
    tokenizer = byte_level_tokenizer()
    detokenizer = Detokenizer(tokenizer.decode, tokenizer.encode("The").ids)
    assert detokenizer.add(tokenizer.encode("🙂").ids[0]) == ""
    assert detokenizer.rest() == "\ufffd"


def test_text_that_starts_with_bos_gets_no_second_one(tmp_path):
    tokenizer = Tokenizer(Checkpoint(str(write_checkpoint(tmp_path, make_tokenizer=sentencepiece_tokenizer))))
    assert tokenizer.encode("The fox").count(1) == tokenizer.encode("<s>The fox").count(1) == 1


@pytest.mark.parametrize(
    ("pieces", "seen"), [(["aE", "N", "D"], ["a", "a", "a"]), (["aE", "x"], ["a", "aEx"])]
)
def test_what_may_be_the_start_of_a_stop_is_held_back(pieces, seen):
    scanner = StopScanner(["END"])
    assert [scanner.add(piece) or scanner.text for piece in pieces] == seen


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_the_scanner_agrees_with_searching_all_text_after_each_piece(pieces, stops):
    scanner, text = StopScanner(stops), ""
    for piece in pieces:
        shown, text = scanner.text, text + piece
        scanner.add(piece)
        assert scanner.text.startswith(shown)
        if found := [text.index(stop) for stop in stops if stop in text]:
            assert scanner.text == text[: min(found)]
            assert text.startswith(scanner.matched, min(found))
            return
    scanner.finish()
    assert (scanner.text, scanner.matched) == (text, None)


@pytest.mark.parametrize(
    ("stop", "text", "matched"),
    [
        ("<s>", "The dog", "<s>"),
        (" dog<s> fox", "The", " dog<s> fox"),
        (" dog<s> cat", "The dog fox sleeps", None),
        ("s>", "The dog fox sleeps", None),
        ("dog fox", "The ", "dog fox"),
    ],
)
def test_a_special_token_can_be_in_a_stop_and_is_never_in_the_text(tiny_engine, stop, text, matched):
    tokenizer, asked = tiny_engine.tokenizer, SamplingParams(stop=(stop,))
    tokens = tokenizer.encode("The dog<s> fox sleeps")
    asked = replace(asked, max_new_tokens=len(tokens), ignore_eos=True)
    request = tiny_engine.inputs.generate(GenerateRequest((5,), asked))
    for position, token in enumerate(tokens):
        chunk = SimpleNamespace(start=position)
        if request.process_output(request.sequences[0], chunk, [SamplerOutput(token)], 0):
            break
    reply = request.reply()
    assert (reply.text, reply.matched_stop, reply.finish_reason) == (
        text,
        matched,
        "stop" if matched else "length",
    )


@cache
def ours_and_the_files():
    checkpoint = Checkpoint(SMOLLM2)
    return Tokenizer(checkpoint), TokenizerFile.from_file(str(checkpoint.folder / "tokenizer.json"))


@given(
    st.lists(st.sampled_from([" ", "\n", "\t", "1", "25", "'s", "<|im_end|>"]) | st.text(max_size=3)).map(
        "".join
    )
)
def test_our_tokens_are_those_of_the_checkpoints_own_file(text):
    ours, file = ours_and_the_files()
    assert ours.encode(text) == file.encode(text).ids


@given(st.lists(st.tuples(st.sampled_from([0, 1, 2, 3, 4]), st.sampled_from([1, 1, 3, 40])), max_size=8))
def test_runs_of_broken_bytes_give_the_same_text_at_a_bounded_cost(runs):
    tokenizer, lengths = byte_level_tokenizer(), []
    alphabet = tokenizer.encode("🙂a").ids
    ids = [alphabet[at] for at, count in runs for _ in range(count)]
    detokenizer = Detokenizer(lambda ids: lengths.append(len(ids)) or tokenizer.decode(ids), alphabet[-1:])
    assert "".join(map(detokenizer.add, ids)) + detokenizer.rest() == tokenizer.decode(ids)
    assert max(lengths) <= 40
