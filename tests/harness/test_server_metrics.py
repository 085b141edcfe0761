"""A server's own metrics: ours, and pages in the layouts of vLLM's and SGLang's."""

from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

import sglang_repro as sgl
from sglang_repro.harness.measure.server_metrics import read_figures, watch_server
from sglang_repro.protocol import GenerateRequest, SamplingParams
from tests.support.servers import serving

VLLM = """# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0"} 3.0
vllm:num_requests_waiting{engine="1"} 4.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 3.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:prefix_cache_hits_total{engine="0"} 1e3
vllm:prefix_cache_hits_created{engine="0"} 1.7e9
"""
SGLANG = """sglang:num_queue_reqs{tp_rank="0"} 2.0
sglang:num_queue_reqs{tp_rank="1"} 2.0
"""
HITS = """sglang:cached_tokens_total{cache_source="device"} 5.0
sglang:cached_tokens_total{cache_source="host"} 2.0
"""


def showing(*pages):
    left = list(pages)
    return SimpleNamespace(fetch=lambda _: left.pop(0) if left[1:] else left[0])


def test_replicas_add_up_and_ranks_do_not():
    assert read_figures(VLLM) == {"waiting": 7, "kv_usage": 0.5, "cached_tokens": 1000}
    with watch_server(showing(SGLANG, SGLANG + HITS), "url") as samples:
        pass
    assert [
        (one["waiting"], one["cached_tokens"], one["preemptions"]) for one in (samples[0], samples[-1])
    ] == [
        (2, 0, None),
        (2, 7, None),
    ]


def test_a_page_of_something_else_is_refused():
    with pytest.raises(ValueError, match="none of vLLM's"), watch_server(showing("<html>"), "url"):
        pass


def test_our_server_is_watched_with_its_key_and_has_histograms(tiny_engine):
    request = GenerateRequest((5, 6, 7, 8), SamplingParams(3, ignore_eos=True))
    with (
        serving(tiny_engine, api_key="k") as url,
        sgl.OpenAI("m", base_url=f"{url}/v1", api_key="k") as server,
    ):
        server.submit_generate(request).result()
        with watch_server(server, f"{url}/metrics") as samples:
            server.submit_generate(request).result()
        families = text_string_to_metric_families(server.fetch(f"{url}/metrics"))
    expected = {
        "waiting": 0,
        "running": 0,
        "kv_usage": 0,
        "preemptions": 0,
        "prompt_tokens": 4,
        "cached_tokens": 3,
    }
    assert samples[-1] == expected | {"at": samples[-1]["at"]}
    values = {one.name: one.value for family in families for one in family.samples}
    names = ("queue_time", "time_to_first_token", "inter_token_latency")
    assert [values[f"sglang_{name}_seconds_count"] for name in names] == [2, 2, 4]
    assert values["sglang_queue_time_seconds_sum"] < values["sglang_time_to_first_token_seconds_sum"]
