"""One program gives the same on the engine, over HTTP, and through OpenAI's API."""

import pytest

import sglang_repro as sgl
from tests.support.backends import generation
from tests.support.checkpoints import SMOLLM2
from tests.support.engines import assert_nothing_held
from tests.support.servers import paused, serving, wait_until

REMOTES = {
    "endpoint": lambda url, model: sgl.RuntimeEndpoint(url),
    "openai": lambda url, model: sgl.OpenAI("any", base_url=f"{url}/v1", tokenizer=str(model)),
}


@sgl.function
def interview(s, country):
    s += sgl.user(f"What is the capital of {country}?")
    with s.assistant():
        s += "It is " + sgl.select("city", ["Rome", "Paris", "Évora"]) + "."
    forks = s.fork(2)
    forks += [sgl.user("Its river?"), sgl.user("Its language?")]
    forks += sgl.assistant(sgl.gen("fact", 8, stop=[".", " of"], temperature=0, return_logprob=True))
    forks.join("concate_and_append")


@pytest.fixture(scope="module")
def expected(shared_smollm2):
    return interview.run("France", backend=shared_smollm2)


@pytest.mark.parametrize("connect", REMOTES.values(), ids=REMOTES)
def test_the_same_results_as_in_process(smollm2, expected, connect):
    with serving(smollm2) as url, connect(url, SMOLLM2) as backend:
        state = interview.run("France", backend=backend)
        streamed = "".join(interview.run("France", backend=backend, stream=True).text_iter())
    assert state.text() == streamed == expected.text()
    assert state["city"] == "Paris"
    ours, theirs = (one.get_meta_info("city")["normalized_prompt_logprobs"] for one in (state, expected))
    assert ours == pytest.approx(theirs, abs=1e-3)
    ours, theirs = (one.get_meta_info("fact")[0] for one in (state, expected))
    assert (ours["prompt_tokens"], ours["cached_tokens"] > 0) == (theirs["prompt_tokens"], True)
    assert [text for *_, text in ours["output_token_logprobs"]] == [
        t for *_, t in theirs["output_token_logprobs"]
    ]


@pytest.mark.parametrize("connect", REMOTES.values(), ids=REMOTES)
def test_bad_input_is_a_value_error_and_a_failed_program_frees_its_call(tiny_engine, tiny_model, connect):
    @sgl.function
    def broken(s, prompt):
        s += prompt + sgl.gen(max_tokens=4000, ignore_eos=True)
        if len(prompt) < 100:
            wait_until(lambda: tiny_engine.stats()["running"])
            raise LookupError

    with serving(tiny_engine) as url, connect(url, tiny_model) as backend:
        with pytest.raises(ValueError, match="too long for the model's context"):
            broken.run("~" * 5000, backend=backend)
        with pytest.raises(LookupError):
            broken.run("The fox", backend=backend)
        wait_until(lambda: not tiny_engine.stats()["running"])
    assert tiny_engine.stats()["forward_passes"] < 4000
    assert_nothing_held(tiny_engine)
    with pytest.raises(RuntimeError, match="shut down"):
        broken.run("~" * 5000, backend=backend)


def test_the_chat_route_answers_as_the_engine_does_and_names_what_it_cannot_do(smollm2):
    @sgl.function
    def chat(s, reply):
        s += sgl.system("Be brief.") + sgl.user("Name a fruit.") + reply

    plain = sgl.assistant(sgl.gen("fruit", 6, temperature=0))
    with serving(smollm2) as url, sgl.OpenAI("any", base_url=f"{url}/v1") as api:
        assert chat.run(plain, backend=api).messages() == chat.run(plain, backend=smollm2).messages()
        for reply, cause in [
            (sgl.assistant(sgl.select("x", ["a", "b"])), "cannot score"),
            (sgl.assistant("A " + sgl.gen()), "cannot continue a reply"),
            (sgl.gen(), "only inside assistant"),
        ]:
            with pytest.raises(sgl.Unsupported, match=cause):
                chat.run(reply, backend=api)


def test_the_endpoint_has_the_servers_key_cache_and_counts(tiny_engine):
    with serving(tiny_engine, api_key="secret") as url:
        with pytest.raises(sgl.BackendError, match="401"):
            sgl.RuntimeEndpoint(url)
        with sgl.RuntimeEndpoint(url, api_key="secret") as backend:
            backend.submit_hint("The fox").result()
            assert backend.stats()["forward_passes"] == 1
            backend.flush_cache()
            assert backend.info().kernels == tiny_engine.info().kernels
    assert tiny_engine.stats()["evictable_tokens"] == 0


def test_a_batch_may_be_wider_than_the_servers_queue(tiny_engine, monkeypatch):
    monkeypatch.setattr("sglang_repro.lang.backends.http.LONGEST_WAIT_S", 0.01)
    request = sgl.GenerateRequest("a", sgl.SamplingParams(2))
    with serving(tiny_engine, max_queue=1) as url, sgl.RuntimeEndpoint(url, max_retries=3) as backend:
        with paused(tiny_engine):
            calls = [backend.submit_generate(request) for _ in range(2)]
            wait_until(lambda: backend.count_retries() > 3 or any(call.done() for call in calls))
        assert all(call.result().finish_reason for call in calls)


def test_a_back_end_of_ones_own_needs_only_its_own_methods():
    class Mine(sgl.SimpleBackend):
        def __init__(self, text):
            self.text = text

        def generate(self, request):
            return generation(self.text)

    class Queued(sgl.Backend):
        submit_generate = submit_score = None

    assert sgl.function(lambda s: s.__iadd__(sgl.gen("x"))).run(backend=Mine("a"))["x"] == "a"
    with pytest.raises(sgl.Unsupported, match="Queued does not define render_chat"):
        interview.run("France", backend=Queued())
