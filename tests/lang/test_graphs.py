import json
import re
from contextlib import suppress

import pytest

import sglang_repro as sgl
from sglang_repro.protocol import Usage
from tests.support.backends import ScriptedBackend, generation, scores


@sgl.function
def expand(s, tip):
    s += f"Expand {tip}:" + sgl.gen("detail", 4)


@sgl.function
def advise(s, topic, width=2):
    s += sgl.system("Give advice.") + sgl.user("Topic: " + topic)
    with s.assistant():
        s += sgl.select("tone", [" yes", " no"]) + sgl.gen("tip", 3)
    detail = expand.run(tip=s["tip"], max_new_tokens=2)["detail"]
    forks = s.fork(width)
    for number, branch in enumerate(forks):
        branch += sgl.user(f"{number}: {topic}, {detail}") + sgl.assistant(sgl.gen("view", 3))
    forks.join("concate_and_append")
    with s.var_scope("ending"):
        s += s["view"][-1] + sgl.gen("summary", 3)
    return {"summary": s["summary"], "asked": [topic]}


def test_a_compiled_graph_gives_the_interpreters_results(tiny_engine):
    compiled, settings = advise.compile(), {"backend": tiny_engine, "temperature": 0, "ignore_eos": True}
    for topic in ("the fox", "{the} dog\n"):
        ours, theirs = compiled.run(topic, **settings), advise.run(topic, **settings)
        assert ours.text() == theirs.text()
        assert (ours.messages(), ours.ret_value) == (theirs.messages(), theirs.ret_value)
        assert all(ours[name] == theirs[name] for name in ("tone", "tip", "view", "ending"))
    with pytest.raises(TypeError, match="width"):
        compiled.run("a", width=3, backend=tiny_engine)


def test_a_compiled_program_has_the_settings_that_its_function_has():
    @sgl.function
    def outer(s, n=1):
        s.set_defaults(tenant="a")
        expand.run("first", priority=n)
        expand.run("second")

    backend = ScriptedBackend(lambda _: generation(""))
    for program in (outer, outer.compile()):
        program.run(backend=backend)
    assert [(one.origin.tenant, one.origin.priority) for one in backend.requests] == [("a", 1), ("a", 0)] * 2
    with pytest.raises(TypeError, match="'n'"):
        outer.compile(n=2).run(n=2, backend=backend)


def test_a_graph_does_not_wait_where_its_function_would():
    @sgl.function
    def chain(s):
        left, right = s.fork(2)
        left += "l" + sgl.gen("x")
        left += left["x"]
        right += "r" + sgl.gen("y")

    backend = ScriptedBackend()
    state = chain.compile().run(backend=backend, stream=True)
    calls = [backend.pending.get(timeout=60), backend.pending.get(timeout=60)]
    for call in calls:
        call.set_result(generation("."))
    assert state.error() is None


def test_the_graph_has_the_prefix_and_the_dataflow():
    graph = advise.trace(backend=ScriptedBackend(), width=3)
    assert graph.constant_prefix == "<system>Give advice.</><user>Topic: "
    assert sum(node.kind == "branch" for node in graph.nodes) == 3
    edges = {(source.label(), target.label()) for source, target in graph.edges()}
    assert {("gen tip", "variable tip"), ("gen detail", "variable detail"), ("fork", "branch")} <= edges
    assert advise.trace(backend=ScriptedBackend(), topic="tea").constant_prefix.endswith("tea</><assistant>")


def test_the_drawing_keeps_text_as_text():
    dot = sgl.function(lambda s, x: s.__iadd__('say "hi"];\\\n' + x)).trace().to_dot()
    labels = [json.loads(label) for label in re.findall(r'label=("(?:[^"\\]|\\.)*")', dot)]
    assert labels == ["start", repr('say "hi"];\\\n'), "argument x"]
    assert dot.count(" -> ") == 2


def number_or_none(s, _):
    with suppress(ValueError):
        return int(s["y"])


@pytest.mark.parametrize(
    "use",
    [
        number_or_none,
        lambda s, x: x == "a",
        lambda s, x: len(s["y"]),
        lambda s, x: x.upper(),
        lambda s, x: [word for word in x],  # noqa: C416
        lambda s, x: ", ".join([x]),
        lambda s, x: s.__iadd__(f"{x}".strip()),
        lambda s, x: s.__iadd__(f"a {x} b".lower()),
        lambda s, x: s.__iadd__(f"{x!r}"),
        lambda s, x: s.__iadd__(f"{x:>9}"),
        lambda s, x: s.__iadd__(json.dumps(f"{x}")),
        lambda s, x: s.__iadd__(sgl.gen(stop=f"{x}")),
        lambda s, x: s.__iadd__(sgl.select("z", [f"{x}"])),
        lambda s, x: s.text(),
    ],
)
def test_a_program_that_depends_on_values_is_refused(use):
    @sgl.function
    def program(s, x):
        s += sgl.gen("y")
        use(s, x)

    with pytest.raises(ValueError, match=r"trace lacks|graph cannot hold|on placeholders"):
        program.compile()


def test_a_batch_warms_its_constant_prefix_even_if_the_rest_cannot_be_traced():
    @sgl.function
    def quiz(s, examples, question, log):
        s += f"Quiz. {examples} Q: {question}"
        log.append(question.upper())
        s += sgl.gen()

    backend, log = ScriptedBackend(lambda _: generation("")), []
    quiz.run_batch([["shots", "a", log], ["shots", "b", log]], backend=backend)
    assert (backend.hints, sorted(log)) == (["Quiz. shots Q: "], ["A", "B"])
    quiz.run_batch([["shots", "a", log], ["shots", "b", log]], backend=backend, frontend={"hint": False})
    assert len(backend.hints) == 1


@sgl.function
def rate(s, review):
    s += f"Review: {review}\nThat was the review. Rate it from one to five. Use digits only.\nRating:"
    s += sgl.gen("rating", 2, temperature=0)


def test_code_movement_moves_what_the_model_approves():
    def answer(request):
        if hasattr(request, "options"):
            return scores([-1], [-2 if request.context.endswith("review.'\nSame meaning:") else 0])
        return generation("", Usage(len(request.prompt)))

    backend = ScriptedBackend(answer)
    movement = rate.move_constants(backend=backend)
    moved = "Rate it from one to five. Use digits only.\n"
    text = movement.program.run("Fine.", backend=backend).text()
    assert text == f"{moved}Review: Fine.\nThat was the review. Rating:"
    assert movement.tokens_gained == len(moved)
    assert "+Rate it from one to five.\n+Use digits only.\n Review: {review}\n" in str(movement)


def test_code_movement_on_real_weights_keeps_every_sentence_and_counts_real_tokens(smollm2):
    movement = rate.move_constants(backend=smollm2)
    before, after = (one.run("Fine.", backend=smollm2, max_new_tokens=0) for one in (rate, movement.program))
    assert sorted(before.text().partition("Rating:")[0].split()) == sorted(
        after.text().partition("Rating:")[0].split()
    )
    lengths = [len(smollm2.tokenizer.encode(one.trace().constant_prefix)) for one in (rate, movement.program)]
    assert movement.tokens_gained == lengths[1] - lengths[0]
