"""Typed calls, whose value shares its tokens with the text around it."""

import pytest

import sglang_repro as sgl
from tests.support.backends import ScriptedBackend, generation


@sgl.function
def typed(s, text, dtype, limit=8):
    s += text + sgl.gen("value", limit, dtype=dtype, temperature=0)


@pytest.mark.parametrize(
    ("text", "dtype", "limit", "value"),
    [
        ('{"country": "Japan", "capital": ', str, 8, '"Tokyo"'),
        ('{"country": "Japan", "capital":', str, 8, '"Tokyo"'),
        ("Counting down: 1, 0, -1, -2, ", int, 8, "-3"),
        ("-1.5, -1.5, -1.5, ", float, 8, "-1.5"),
        ("1+1 is 2.\n1+2 is 3.\n2+2 is ", float, 3, "4"),
        ("Counting: 3, 4, 5, ", int, 1, "6"),
        ("import os\nDEBUG = ", bool, 8, "False"),
    ],
)
def test_neither_a_space_before_a_value_nor_a_sign_after_it_spoils_it(smollm2, text, dtype, limit, value):
    state = typed.run(text, dtype, limit, backend=smollm2, stream=True)
    assert "".join(state.text_iter()) == state.text() == text + value
    assert state["value"] == value


def test_a_server_that_stops_at_the_space_is_asked_with_it():
    @sgl.function
    def program(s):
        s += sgl.assistant("It is " + sgl.gen_int("value"))

    backend = ScriptedBackend(lambda request: generation("7" * request.prompt.endswith(" ")))
    assert program.run(backend=backend).messages() == [{"role": "assistant", "content": "It is 7"}]
    assert [request.messages[-1]["content"] for request in backend.requests] == ["It is", "It is "]
