"""No constraint can kill the engine, or keep another one waiting."""

import json
import signal
import threading
from concurrent.futures import wait

import httpx2
import psutil
import pytest

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, SamplingParams
from sglang_repro.runtime.constrained import compiler, worker
from tests.support.servers import serving

SLOW = [f"(a|b)*a(a|b){{30}}{number}" for number in range(120)]


def chain(length, link):
    parts = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": parts | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def nested(inner):
    return {"properties": {"a": inner}}


def submit(engine, **constraint):
    return engine.submit_generate(GenerateRequest("a", SamplingParams(8, **constraint)))


def workers():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return {child for child in alive if worker.__file__ in child.cmdline()}


@pytest.fixture
def runs(monkeypatch):
    """The texts that workers were given, and what became of each. `begun` is released as one starts."""
    outcomes, begun, run = {}, threading.Semaphore(0), worker.Worker.run

    def noting(self, kind, function, text, *seconds):
        outcomes[text] = None
        begun.release()
        try:
            return run(self, kind, function, text, *seconds)
        except Exception as error:
            outcomes[text] = type(error).__name__
            raise

    monkeypatch.setattr(worker.Worker, "run", noting)
    return outcomes, begun


def test_a_schema_that_overflows_the_stack_is_a_400(tiny_engine):
    def ask(schema):
        settings = {"json_schema": json.dumps(schema), "max_new_tokens": 4}
        return httpx2.post(f"{url}/generate", json={"text": "a", "sampling_params": settings}, timeout=60)

    with serving(tiny_engine) as url:
        refused, served = ask(chain(1000, nested)), ask(chain(100, nested))
    assert (refused.status_code, served.status_code) == (400, 200)
    assert "nested too deeply" in refused.text


def test_in_lockstep_the_callers_stack_does_not_matter(tiny_model):
    with sgl.Engine(tiny_model, lockstep=True) as engine:
        caller = worker.thread_with_stack(2**18)
        call = caller.submit(submit, engine, json_schema=json.dumps(chain(300, nested))).result()
        assert call.result().output_ids


def test_what_would_hang_or_exhaust_llguidance_is_refused(tiny_engine, monkeypatch):
    monkeypatch.setattr(compiler, "GRAMMAR_SECONDS", 0.3)
    for schema, cause in [
        (chain(5000, lambda inner: inner), "nested too deeply"),
        (
            chain(40, lambda inner: {"type": "array", "items": inner, "minItems": 2, "maxItems": 2}),
            "Too many",
        ),
        ({"$ref": "#"}, "nothing fits it"),
        ({"type": "object", "required": ["a"]} | nested({"$ref": "#"}), "Too many items"),
        ({"allOf": [{"anyOf": [{"required": [f"{n}"]}, nested({})]} for n in range(40)]}, "too large"),
        ({"type": "integer", "multipleOf": 2**30}, "s of CPU time to compile"),
        ({"pattern": r"^(\p{L}|((a{1000}){1000}){1000})$"}, "requires over 65536"),
        ({"patternProperties": {"(a{1000}){1000}": {}}}, "requires over 65536"),
    ]:
        with pytest.raises(ValueError, match=cause):
            submit(tiny_engine, json_schema=json.dumps(schema)).result()
    assert submit(tiny_engine, json_schema='{"const": 1}').result().text == "1"


@pytest.mark.parametrize("way", ["append", "retokenize"])
def test_a_constraint_that_fails_midway_is_an_error_not_a_finished_output(tiny_model, way):
    endless = {"type": "array", "minItems": 1, "items": {"$ref": "#/items"}}
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}], "minItems": 2, "items": endless}
    with sgl.Engine(tiny_model, jump_tokens=way) as engine, pytest.raises(ValueError, match="be followed"):
        engine.generate("a", {"json_schema": schema})


def test_one_output_that_exhausts_a_machine_does_not_spoil_it_for_others(tiny_engine):
    endless = {"type": "string", "pattern": "^a*$", "minLength": 10**9}
    schema = SamplingParams.from_dict({"json_schema": {"anyOf": [{"type": "null"}, endless]}})
    machine = tiny_engine.inputs.decoding.compiler.compile(schema).result()
    matcher, bystander = machine.matcher(), machine.matcher()
    bystander.advance(machine.vocabulary.encode(b"n"))
    matcher.advance(machine.vocabulary.encode(b'"'))
    with pytest.raises(ValueError, match="cannot be followed"):
        matcher.advance(matcher.forced_tokens())
    assert tiny_engine.inputs.decoding.compiler.compile(schema).result().matches("null")
    bystander.advance(machine.vocabulary.encode(b"ull"))
    assert bystander.may_end()


def test_a_worker_that_dies_is_an_error_and_is_replaced(tiny_engine, runs):
    others, (_, begun) = workers(), runs
    call = submit(tiny_engine, regex=SLOW[0])
    begun.acquire()
    (process,) = workers() - others
    process.send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match="compiling the regex died"):
        call.result()
    assert submit(tiny_engine, regex="yes|no").result().text in ("yes", "no")
    assert not tiny_engine.inputs.decoding.compiler.warnings
    submit(tiny_engine, regex="a{5000}").result()
    assert "llguidance" in tiny_engine.info().warnings[-1]
    tiny_engine.shutdown()
    assert workers() <= others


@pytest.mark.parametrize("way", ["future", "stream", "dropped"])
def test_what_nobody_waits_for_is_not_compiled(tiny_engine, runs, way):
    outcomes, begun = runs
    requests = [GenerateRequest("a", SamplingParams(regex=regex)) for regex in SLOW]
    if way == "future":
        calls = list(map(tiny_engine.submit_generate, requests))
    else:
        calls = [tiny_engine.prepare(requests, stream=False)]
    begun.acquire()
    for call in calls if way != "dropped" else ():
        call.cancel()
    calls.clear()
    assert submit(tiny_engine, regex="yes|no").result().text in ("yes", "no")
    for lane in tiny_engine.inputs.decoding.compiler._lanes:
        lane.thread.submit(int).result()
    assert len(outcomes) < 20
    assert outcomes[SLOW[0]] == "CancelledError"


def test_a_quick_pattern_overtakes_slow_ones(tiny_engine):
    before = [submit(tiny_engine, regex=regex) for regex in SLOW[:60]]
    quick = submit(tiny_engine, regex="yes|no")
    after = [submit(tiny_engine, regex=regex) for regex in SLOW[60:]]
    assert quick.result().text in ("yes", "no")
    assert len(wait(before + after, timeout=0).done) < 10
    for call in before + after:
        call.cancel()


def test_a_job_that_is_too_slow_for_an_express_lane_gets_its_full_time(tiny_engine, monkeypatch):
    hurried, build = threading.Event(), compiler.AutomatonMachine

    def needing_full_time(regex, vocabulary, its_worker):
        if its_worker.share < 1:
            hurried.set()
            raise worker.TooSlow
        return hurried.wait(60) and build(regex, vocabulary, its_worker)

    monkeypatch.setattr(compiler, "AutomatonMachine", needing_full_time)
    calls = [submit(tiny_engine, regex=regex) for regex in "abc"]
    assert [call.result().text for call in calls] == list("abc")
    assert not tiny_engine.inputs.decoding.compiler.warnings
