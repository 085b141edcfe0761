"""The contract that every adapter keeps, on the real system."""

import itertools
import os
import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import sglang_repro as sgl
import sglang_repro.run  # registers the schema
from sglang_repro.harness.config import system_factory
from sglang_repro.harness.systems.quality import Reference
from sglang_repro.inputs.devices import cpu_has_bfloat16
from sglang_repro.protocol import (
    EXTRA_SAMPLING,
    GenerateRequest,
    Origin,
    SamplingParams,
    ScoreRequest,
    SessionTurn,
    Splice,
)
from tests.support.checkpoints import SMOLLM2
from tests.support.servers import wait_until

ENGINES = ["vllm", "llama_cpp", "openvino"]
SYSTEMS = [*ENGINES, "vllm_no_cache", "guidance", "guidance_paper", "lmql", "transformers"]
pytestmark = pytest.mark.peers

STORY = "The keeper climbed the stairs of the lighthouse every evening, and counted them as he went. " * 6


@sgl.function
def write(s, prompt, max_tokens=12):
    s += prompt + sgl.gen("text", max_tokens, temperature=0)


@sgl.function
def choose(s, country):
    s += f"{STORY}The capital of {country} is" + sgl.select("city", [" Rome", " Paris", " Kuala Lumpur"])


def start(name, *settings):
    overrides = [f"system={name}", "system.build=community", *settings]
    with initialize_config_module("sglang_repro.configs", version_base="1.3"):
        return system_factory(OmegaConf.to_object(compose("run", overrides)).system)()


def group_of(backend):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        found += [int(stat.parent.name)] * (int(group) == backend.child._process.pid and state != "Z")
    return found


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_contract(name, smollm2):
    backend = start(name, "system.dtype=float32")
    try:
        greedy_text_is_ours(backend, smollm2)
        stops_and_limits_hold(backend)
        extras_are_ours_or_refused(backend, smollm2)
        select_finds_the_answer(backend, smollm2)
        a_pause_stops_all_but_the_guard(backend)
        patterns_are_kept(backend)
        a_flush_makes_the_cache_cold(backend, caches=name in ("vllm", "llama_cpp"))
        bad_input_fails_alone(backend)
        a_crash_fails_the_call_and_leaves_no_process(backend)
    finally:
        backend.shutdown()


@sgl.function
def branch(s, opening, aside):
    s += STORY + "So it went on, for year after year after year, and so it goes on today. Nobody knows why."
    if opening:
        s += "He" + sgl.gen("opening", opening, temperature=0)
    forks = s.fork(3)
    for fork, country in zip(forks, ("France", "Italy", "Spain"), strict=True):
        fork += f" {country} was his home. {aside}His home was in" + sgl.gen("home", 2, temperature=0)
    forks.join()


@pytest.mark.parametrize("name", ENGINES)
def test_branches_do_not_see_one_another(name, smollm2):
    backend = start(name, "system.dtype=float32")
    try:
        # The fork follows text or an answer, and its branches end within that block of KV or beyond it.
        for case in itertools.product((0, 3), ("", STORY)):
            backend.flush_cache()
            theirs, ours = (branch.run(*case, backend=one)["home"] for one in (backend, smollm2))
            assert theirs == ours
            assert len(set(ours)) > 1
    finally:
        backend.shutdown()


@pytest.fixture(scope="module")
def reference():
    return Reference(SMOLLM2)


@pytest.mark.parametrize("model", ["openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_vllm_takes_8_bits_of_a_model_whose_tensors_are_named_otherwise(model):
    backend = start("vllm", f"model.path={model}", "system.quantization=int8", "system.dtype=float32")
    try:
        assert 1e-3 < Reference(model).compare(backend)["kl_divergence"] < 0.1
    finally:
        backend.shutdown()


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *itertools.product(ENGINES, ("none", "int8")),
        *itertools.product(("llama_cpp", "openvino"), ["int4"]),
        ("transformers", "none"),
    ],
)
def test_a_lower_precision_is_named_and_stays_near_float32(name, quantization, reference):
    dtype = "bfloat16"
    if name == "openvino" and not cpu_has_bfloat16():
        if quantization == "none":
            with pytest.raises(sgl.BackendError, match="cannot compute in bfloat16 on this CPU"):
                start(name, "system.dtype=bfloat16")
            return
        dtype = "float32"
    backend = start(name, f"system.dtype={dtype}", f"system.quantization={quantization}")
    try:
        info, quality = backend.info(), reference.compare(backend)
        assert (info.dtype, info.details["quantization"]) == (dtype, quantization)
        least, most = {"none": (1e-5, 5e-3), "int8": (1e-3, 0.3), "int4": (1e-2, 0.5)}[quantization]
        assert least < quality["kl_divergence"] < most
        days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
        # Float32 gives Wednesday only 29%, which 4 bits can overturn. It gives Friday 90%.
        *given, expected = days if quantization == "int4" else days[:3]
        assert write.run(", ".join(given) + ",", max_tokens=1, backend=backend)["text"] == f" {expected}"
    finally:
        backend.shutdown()


@pytest.mark.parametrize("name", ["guidance", "lmql"])
def test_a_library_runs_in_bfloat16(name):
    backend = start(name, "system.dtype=bfloat16")
    try:
        assert backend.info().dtype == "bfloat16"
        assert choose.run("France", backend=backend)["city"] == " Paris"
        stops_and_limits_hold(backend)
    finally:
        backend.shutdown()


def greedy_text_is_ours(backend, engine):
    prompts = [["Counting: 1, 2, 3,"], ["x = {'a': [1], 'b': [2], 'c': [3], 'd': [4], 'e':"], [STORY + "The"]]
    prompts.append(["Monday, Tuesday,", 3])  # One call's limit must not shape the others.
    theirs, ours = (write.run_batch(prompts, backend=one) for one in (backend, engine))
    assert [state["text"] for state in theirs] == [state["text"] for state in ours]
    for count in ("prompt_tokens", "completion_tokens"):
        assert theirs[0].get_meta_info("text")[count] in (None, ours[0].get_meta_info("text")[count])
    assert backend.info().version


def extras_are_ours_or_refused(backend, engine):
    (seven,), (friday,) = engine.tokenizer.encode("7"), engine.tokenizer.encode(" Friday")
    chat = engine.render_chat([{"role": "user", "content": "What is 1 + 1?"}], add_generation_prompt=True)
    cases = {
        "frequency_penalty": ("no no no no no no", 2),
        "presence_penalty": ("Counting: 1, 2, 3,", 2),
        "repetition_penalty": ("Counting: 1, 2, 3,", 1.8),
        "min_new_tokens": (chat + "1 + 1 = 2.", 16),
        "stop_token_ids": ("Monday, Tuesday,", (friday,)),
        "stop_regex": ("Counting: 1, 2, 3,", ("[6-9]",)),
        "logit_bias": ("Monday, Tuesday,", ((seven, 30),)),
        "min_p": ("Counting: 1, 2, 3,", 0.99),
    }
    assert cases.keys() == set(EXTRA_SAMPLING)
    wrong = {}
    for name, (prompt, value) in cases.items():
        plain = SamplingParams(16, 2 * (name == "min_p"), seed=1)
        request = GenerateRequest(prompt, replace(plain, **{name: value}))
        ours = engine.submit_generate(request).result().text
        without = engine.submit_generate(GenerateRequest(prompt, plain)).result().text
        assert ours != without, name
        if name not in backend.honours:
            with pytest.raises(sgl.Unsupported, match=name):
                backend.submit_generate(request)
            continue
        # Beside a longer prompt, so that a batch pads this one.
        calls = [backend.submit_generate(one) for one in (request, replace(request, prompt=chat * 2))]
        theirs, _ = (call.result().text for call in calls)
        # Guidance writes the prompt's last token anew, and so penalises that too.
        heals = (type(backend).__name__, name) == ("Guidance", "repetition_penalty")
        if theirs == without if heals else theirs != ours:
            wrong[name] = theirs, ours
    assert not wrong
    for request in (
        GenerateRequest("a", origin=Origin(lora_path="b")),
        GenerateRequest("a", session=SessionTurn("b", None)),
    ):
        with pytest.raises(sgl.Unsupported, match=r"lora_path|session"):
            backend.submit_generate(request)
    with pytest.raises(sgl.Unsupported, match="splices"):
        backend.submit_score(ScoreRequest("abc", ("d",), splices=(Splice(1, 2, 3),)))


def stops_and_limits_hold(backend):
    assert write.run("Counting: 1, 2, 3,", stop=", 6", backend=backend)["text"] == " 4, 5"
    assert write.run("Monday, Tuesday,", max_tokens=1, backend=backend)["text"] == " Wednesday"


def select_finds_the_answer(backend, engine):
    theirs, ours = (
        choose.run_batch([["France"], ["Malaysia"], ["France"]], backend=one) for one in (backend, engine)
    )
    assert [state["city"] for state in theirs] == [" Paris", " Kuala Lumpur", " Paris"]
    # Guidance gives no scores, and llama.cpp's KV is in F16.
    tolerance = {"Guidance": None, "LlamaCpp": 0.1}.get(type(backend).__name__, 2e-3)
    for one, other in zip(theirs, ours, strict=True) if tolerance else ():
        expected = other.get_meta_info("city")["normalized_prompt_logprobs"]
        assert one.get_meta_info("city")["normalized_prompt_logprobs"] == pytest.approx(
            expected, abs=tolerance
        )


def a_pause_stops_all_but_the_guard(backend):
    def awake():
        return [pid for pid in group_of(backend) if ") T " not in Path(f"/proc/{pid}/stat").read_text()]

    backend.set_paused(True)
    wait_until(lambda: awake() == [backend.child._process.pid])
    backend.set_paused(False)


def patterns_are_kept(backend):
    regex = r' \{"age": [0-9]{1,2}, "pet": "(cat|dog)"\}'
    assert re.fullmatch(regex, write.run("As JSON:", regex=regex, max_tokens=40, backend=backend)["text"])
    # Equal masks in a row: each digit must still come from the model.
    year = write.run("Years: 1935, 1936, 1937,", regex=" [12][0-9]{3}", backend=backend)
    assert year["text"] == " 1938"
    cut = write.run("Years: 1935, 1936, 1937,", regex=" [12][0-9]{3}", max_tokens=3, backend=backend)
    # Guidance counts tokens in its own way under a pattern, and may pass the limit.
    assert cut["text"] in ((" 193", " 1938") if type(backend).__name__ == "Guidance" else (" 19",))


def a_flush_makes_the_cache_cold(backend, caches):
    def cached():
        return write.run(STORY + "He", max_tokens=1, backend=backend).get_meta_info("text")["cached_tokens"]

    cached()
    warm = cached()
    if "cache_salt" in backend.honours:
        salted = GenerateRequest(STORY + "He", SamplingParams(1), origin=Origin(cache_salt="another tenant"))
        assert not backend.submit_generate(salted).result().usage.cached_tokens
    backend.flush_cache()
    assert (bool(warm), cached() or 0) == (caches, 0)


def bad_input_fails_alone(backend):
    with pytest.raises(ValueError, match="too long"):
        write.run("word " * 9000, backend=backend)
    with pytest.raises(sgl.Unsupported):
        backend.submit_generate(GenerateRequest("a", logprobs=True))
    backend.submit_generate(GenerateRequest("Once", SamplingParams(4))).cancel()
    assert write.run("Monday, Tuesday,", max_tokens=1, backend=backend)["text"] == " Wednesday"


def a_crash_fails_the_call_and_leaves_no_process(backend):
    call = backend.submit_generate(GenerateRequest(STORY, SamplingParams(2000, 0, ignore_eos=True)))
    os.kill(min(set(group_of(backend)) - {backend.child._process.pid}), signal.SIGKILL)
    with pytest.raises(sgl.BackendError, match="process ended"):
        call.result(timeout=60)
    backend.shutdown()
    wait_until(lambda: not group_of(backend))
