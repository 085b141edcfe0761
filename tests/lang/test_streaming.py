import asyncio
import threading

import pytest

import sglang_repro as sgl
from sglang_repro.lang.transcript import added_text
from sglang_repro.protocol import Generation, Usage
from tests.support.backends import ScriptedBackend, generation


@sgl.function
def story(s):
    s += sgl.user("Tell a story.") + sgl.assistant(sgl.gen("start", 3, temperature=0))
    s += sgl.user(f"{len(s['start'])} letters? Go on.") + sgl.assistant(sgl.gen("end", 3, temperature=0))


def test_pieces_add_up_to_the_text_and_to_one_variable(smollm2):
    whole = story.run(backend=smollm2)
    assert "".join(story.run(backend=smollm2, stream=True).text_iter()) == whole.text()
    assert "".join(story.run(backend=smollm2, stream=True).text_iter("end")) == whole["end"]
    assert story.run(backend=smollm2, stream=True)["end"] == whole["end"]
    assert list(whole.text_iter("start")) == [whole["start"]]

    async def read():
        state = story.run(backend=smollm2, stream=True)
        return [piece async for piece in state.text_async_iter("end", return_meta_data=True)]

    pieces = asyncio.run(read())
    assert "".join(text for text, _ in pieces) == whole["end"]
    assert pieces[-1][1]["completion_tokens"] == 3


@pytest.mark.parametrize(("name", "first"), [(None, "a1"), ("x", "1")])
def test_a_piece_arrives_before_its_call_ends(name, first):
    backend, started = ScriptedBackend(), threading.Event()

    @sgl.function
    def program(s):
        s += "a" + sgl.gen("x")
        backend.on_progress(Generation("1", None, Usage()))
        started.set()

    pieces = program.run(backend=backend, stream=True).text_iter(name)
    started.wait()
    assert next(pieces) == first
    backend.pending.get_nowait().set_result(generation("12"))
    assert list(pieces) == ["2"]


def test_a_streams_return_value_is_waited_for():
    @sgl.function
    def program(s):
        s += sgl.pause(0.01) + sgl.gen("x")
        return s["x"]

    assert program.run(backend=ScriptedBackend(lambda _: generation("a")), stream=True).ret_value == "a"


@pytest.mark.parametrize("name", [None, "x"])
def test_a_streams_reader_gets_the_programs_error(name):
    state = sgl.function(lambda s: 1 / 0).run(backend=ScriptedBackend(), stream=True)
    with pytest.raises(ZeroDivisionError):
        list(state.text_iter(name))


def test_streaming_a_variable_that_never_comes_is_an_error():
    with pytest.raises(KeyError, match="never"):
        list(sgl.function(lambda s: None).run(backend=ScriptedBackend(), stream=True).text_iter("never"))


@pytest.mark.parametrize(
    ("old", "new"),
    [("[a] red\n", "[a]red[end]"), ("[a]red\n", "[a]red[end]"), ("[a](now)red", "[a]red[end]")],
)
def test_text_that_a_template_rewrote_is_not_sent_twice(old, new):
    assert added_text(old, new) == "[end]"
