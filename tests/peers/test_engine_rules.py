"""The hits that `explain` predicts for an engine, against those that the real engine counts."""

import shutil
from dataclasses import replace
from itertools import zip_longest

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import sglang_repro as sgl
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.protocol import GenerateRequest, SamplingParams
from sglang_repro.traffic.engines.choice import EngineChoice
from sglang_repro.traffic.layout.prompts import PromptEncoder
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.report.explanation import Explanation
from tests.peers.test_baselines import start
from tests.support.checkpoints import SMOLLM2
from tests.support.servers import serving

pytestmark = pytest.mark.peers
KV_TOKENS, OUTPUT_TOKENS = 2**17, 2
# llama.cpp's own default, where the adapter has chosen another. On a CPU, vLLM has no blocks of 16.
SETTINGS, PAGES = {"vllm": [], "llama_cpp": ["+system.options.kv_unified=null"]}, {"vllm": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Hits depend on the tokenizer alone, so one narrow layer will do."""
    folder, lender = tmp_path_factory.mktemp("narrow"), Checkpoint(SMOLLM2)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=lender.config["vocab_size"], max_position_embeddings=2**15, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in lender.folder.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="module")
def logs(data_dir):
    """Conversations that take turns are the hard case for llama.cpp's slots."""
    tau, lmcache = (
        [replace(one, output_tokens=OUTPUT_TOKENS) for one in Trace(data_dir / name)]
        for name in ("tau_bench", "lmcache")
    )
    chats = [[one for one in tau if one.conversation == str(number)] for number in range(5)]
    return {
        "tau_bench": [one for chat in chats for one in chat],
        "tau_bench, in turns": [one for turn in zip_longest(*chats) for one in turn if one],
        "lmcache": lmcache,
    }


def hold_predictions_against(backend, name, model, logs):
    tokenizer = Tokenizer(Checkpoint(str(model)))
    encoder, sampling = (
        PromptEncoder(tokenizer),
        SamplingParams(OUTPUT_TOKENS, temperature=0, ignore_eos=True),
    )
    for title, requests in logs.items():
        explanation = Explanation(tokenizer, (), EngineChoice(name, page=PAGES.get(name)))
        explanation.read(requests)
        found, texts = explanation.result(), (encoder.decode(one.tokens) for one in encoder.prompts(requests))
        backend.flush_cache()
        usages = [backend.submit_generate(GenerateRequest(text, sampling)).result().usage for text in texts]
        assert sum(one.prompt_tokens for one in usages) == found["prompt_tokens"]
        counted = sum(one.cached_tokens for one in usages) / found["prompt_tokens"]
        rates = found["engine_hit_rate"], counted, found["optimal_hit_rate"]
        print(name, title, len(usages), "predicted {:.2%}, counted {:.2%}, attainable {:.2%}".format(*rates))
        assert found["engine_hit_rate"] == pytest.approx(counted, abs=0.0005)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_peer_hits_what_its_rules_say(name, model, logs):
    sizes = f"model.path={model}", f"system.kv_tokens={KV_TOKENS}", "system.dtype=float32"
    backend = start(name, *sizes, *SETTINGS[name])
    try:
        hold_predictions_against(backend, name, model, logs)
    finally:
        backend.shutdown()


def test_our_server_hits_what_its_rules_say(model, logs):
    with sgl.Engine(model, kv_tokens=KV_TOKENS) as engine, serving(engine) as url:
        backend = sgl.RuntimeEndpoint(url)
        hold_predictions_against(backend, "sglang", model, logs)
        backend.shutdown()
