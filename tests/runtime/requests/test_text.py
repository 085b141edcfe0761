import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.runtime.requests.detokenizer import Detokenizer
from sglang_repro.runtime.requests.stops import StopScanner
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint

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
