"""The core, stepped by hand."""

import threading

from sglang_repro.protocol import Clock, GenerateRequest, SamplingParams, ScoreRequest
from sglang_repro.runtime.core.assembly import open_core
from sglang_repro.runtime.core.engine_core import EngineCore
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.schedule_batch import SamplerOutput
from tests.support.engines import assert_nothing_held, greedy


def drain(core):
    outputs = []
    while not core.is_idle:
        outputs += core.step()
    return outputs


def test_requests_are_added_stepped_and_aborted_with_no_thread(tiny_model, tiny_engine):
    before = set(threading.enumerate())
    inputs, core = open_core(str(tiny_model))
    asked = GenerateRequest("The quick brown fox", SamplingParams.from_dict(greedy(5)))
    whole, streamed, aborted = (inputs.generate(asked, streams=streams) for streams in (False, True, False))
    select = inputs.score(ScoreRequest("The quick brown", (" fox", " lazy dog")))
    for request in (whole, streamed, aborted, select):
        core.add_request(request)
    outputs = core.step()
    core.abort(aborted)
    outputs += drain(core)
    assert set(threading.enumerate()) <= before

    def of(request):
        return [output for output in outputs if output.request is request]

    expected = tiny_engine.generate(asked.prompt, greedy(5))["output_ids"]
    assert [(list(one.reply.output_ids), one.is_finished) for one in of(whole)] == [(expected, True)]
    assert [list(one.reply.output_ids) for one in of(streamed)] == [expected[:n] for n in range(1, 6)]
    assert of(aborted) == []
    assert [len(one.reply.options) for one in of(select)] == [2]
    assert_nothing_held(core)


def test_a_refused_constraint_is_an_output_and_the_others_go_on(tiny_model):
    inputs, core = open_core(str(tiny_model))
    broken = inputs.generate(GenerateRequest("The", SamplingParams(json_schema='{"type": "nothing"}')))
    core.add_request(broken)
    core.add_request(inputs.generate(GenerateRequest("The", SamplingParams(1))))
    first, second = drain(core)
    assert (first.request, type(first.error), second.error) == (broken, ValueError, None)


def test_a_cost_model_on_virtual_time_can_stand_in_for_the_model(tiny_engine):
    class SecondPerToken(Clock):
        time = 0.0

        def now(self):
            return self.time

        def launch(self, chunks):
            self.time += sum(len(chunk.tokens) for chunk in chunks)
            return lambda: [[SamplerOutput(7) for _ in chunk.sampler_inputs] for chunk in chunks]

    world = SecondPerToken()
    core = EngineCore(lambda: EngineOptions().scheduler_factory()(100), runner=world, clock=world)
    asked = GenerateRequest(tuple(range(10)), SamplingParams(3))
    core.add_request(tiny_engine.inputs.generate(asked))
    (output,) = drain(core)
    assert (output.reply.first_token_at, world.now()) == (10, 12)
