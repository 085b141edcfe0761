"""Speculation must change the bill and nothing else. The API is our own server, on real weights."""

import pytest

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.protocol import GenerateRequest, Origin, SamplingParams, Surplus
from sglang_repro.runtime.speculation import answer_from, applies_to
from sglang_repro.workloads import api_extraction
from tests.support.servers import scripted_server, serving

SHOTS = "Land: Italy\nCity: Rome\nRiver: Tiber\n\nLand: Austria\nCity: Vienna\nRiver: Danube\n\nLand:"


def line(name, limit=6):
    return sgl.gen(name, limit, stop="\n", temperature=0)


@pytest.fixture(scope="module")
def url(shared_smollm2):
    with serving(shared_smollm2) as address:
        yield f"{address}/v1"


def with_and_without(url, run):
    """What speculation cost, once it has given the same text as plain calls."""
    texts, bills = [], []
    for speculate in (True, False):
        with sgl.OpenAI("any", base_url=url) as api:
            texts.append([state.text() for state in run(backend=api, frontend={"speculate": speculate})])
            bills.append(api.stats())
    assert texts[0] == texts[1]
    return bills


@pytest.mark.parametrize(
    ("rest", "lookahead", "calls"),
    [
        pytest.param("\nCity:" + line("city") + "\nRiver:" + line("river"), 8, 1, id="the guess holds"),
        pytest.param("\nAnthem:" + line("anthem"), 8, 2, id="another constant"),
        pytest.param("\nCity: " + line("city"), 8, 2, id="a trailing space"),
        pytest.param("\nCit" + line("city"), 8, 2, id="inside a token"),
        pytest.param("\nCity:" + line("city") + "\nRiver:" + line("river"), 1, 2, id="the surplus runs out"),
        pytest.param("\nCity:" + line("city", 1), 8, 1, id="a token limit"),
        pytest.param("\n" + sgl.select("key", ["City", "Sea"]) + ":" + line("value"), 8, 3, id="a select"),
        pytest.param("\nCity:" + sgl.gen("city", 4, stop="\n", seed=1), 8, 2, id="other settings"),
    ],
)
def test_the_same_text_in_fewer_calls(url, rest, lookahead, calls):
    @sgl.function(num_api_spec_tokens=lookahead)
    def program(s):
        s += SHOTS + line("land") + rest

    speculating, _ = with_and_without(url, lambda **options: [program.run(**options)])
    assert speculating["calls"] == calls


def test_the_extraction_workload_is_billed_for_less_input(url, data_dir):
    batch = [task.arguments for task in api_extraction.build(DataSource(str(data_dir)), "small", 2).tasks]
    speculating, plain = with_and_without(
        url, lambda **options: api_extraction.extract.run_batch(batch, **options)
    )
    assert speculating["calls"] + speculating["speculation_hits"] == plain["calls"] == 6
    assert 2 * speculating["prompt_tokens"] < plain["prompt_tokens"]


@pytest.mark.parametrize("token_ends", [None, (2, 3, 7, 8, 12)])
def test_a_surplus_that_stops_short_of_the_stop_answers_nothing(token_ends):
    sampling = SamplingParams(temperature=0, stop=("\n",))
    surplus = Surplus("Name:", " A\nRole: eng", token_ends, False, sampling)
    assert answer_from(surplus, "Name: A\nRole:", sampling) is None
    longer = Surplus("Name:", " A\nRole: eng\n", token_ends and (*token_ends, 13), False, sampling)
    assert answer_from(longer, "Name: A\nRole:", sampling).text == " eng"
    assert answer_from(longer, "Name: A\nRole: ", sampling) is None


def test_a_chat_apis_one_reply_fills_a_form_or_fails_plainly():
    @sgl.function(num_api_spec_tokens=32)
    def form(s, second):
        s += sgl.user("Fill the form.") + sgl.assistant("Land:" + line("land") + second + line("city"))

    reply = {"choices": [{"message": {"content": "Land: Peru\nCity: Lima"}, "finish_reason": "stop"}]}
    with scripted_server(lambda *_: (200, reply)) as address, sgl.OpenAI("m", base_url=address) as api:
        state = form.run("\nCity:", backend=api)
        assert (state["land"], state["city"], api.stats()["calls"]) == (" Peru", " Lima", 1)
        with pytest.raises(sgl.BackendError, match="does not start with"):
            form.run("\nTown:", backend=api)


def test_a_call_whose_settings_count_from_its_own_start_is_not_speculated():
    assert applies_to(GenerateRequest("a", lookahead=8))
    for sampling in ({"min_tokens": 2}, {"presence_penalty": 1}, {"stop_regex": "b"}):
        assert not applies_to(GenerateRequest("a", SamplingParams.from_dict(sampling), lookahead=8))
    assert not applies_to(GenerateRequest("a", lookahead=8, origin=Origin(lora_path="mine")))
