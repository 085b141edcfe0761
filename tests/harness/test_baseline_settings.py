"""A baseline gets our tokens, settings and ends of text, whatever the checkpoint's own files say.

Transformers' worker runs here in this environment. tests/peers runs each worker in its own.
"""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.baselines.base import Model
from sglang_repro.baselines.libraries import Guidance, Lmql, Transformers
from sglang_repro.baselines.workers.on_transformers import Worker
from sglang_repro.protocol import GenerateRequest, Origin, SamplingParams, ScoreRequest
from tests.support.checkpoints import edit_config, sentencepiece_tokenizer, write_checkpoint

GREEDY = SamplingParams(12, 0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only config.json names the third token of a greedy output as an end of text."""
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), dtype=torch.float32, make_tokenizer=sentencepiece_tokenizer
    )
    with sgl.Engine(folder) as engine:
        written = engine.submit_generate(GenerateRequest("The fox", GREEDY)).result().output_ids
    edit_config(folder, eos_token_id=written[2])
    own = {"eos_token_id": 2, "suppress_tokens": written[:1], "no_repeat_ngram_size": 1, "num_beams": 2}
    (folder / "generation_config.json").write_text(json.dumps(own))
    return folder


def adapter(kind, folder, answer):
    """With `answer` in place of the pipes to a worker."""
    backend = object.__new__(kind)
    backend.model = Model(str(folder), "cpu", None, False, True, "float32")
    backend._submit = lambda request: SimpleNamespace(result=lambda: answer(request))
    return backend


def test_transformers_writes_and_scores_as_our_engine_does(folder):
    def answer(request):
        with torch.inference_mode():
            return (
                worker.score(request) if isinstance(request, ScoreRequest) else worker.generate([request])[0]
            )

    backend = adapter(Transformers, folder, answer)
    worker = Worker(*backend.model.worker_settings().values(), split_images=True)
    with sgl.Engine(folder) as engine:
        assert engine.submit_generate(GenerateRequest("The fox", GREEDY)).result().finish_reason == "stop"
        for text in ("The fox", "<s>The fox"):
            for adds in (True, False):
                call = GenerateRequest(text, GREEDY, add_special_tokens=adds)
                theirs, ours = (one.submit_generate(call).result() for one in (backend, engine))
                assert (theirs.text, theirs.usage) == (ours.text, replace(ours.usage, cached_tokens=None))
                choice = ScoreRequest(text, (" yes",), add_special_tokens=adds)
                theirs, ours = (one.submit_score(choice).result().options[0] for one in (backend, engine))
                assert theirs.context_tokens == ours.context_tokens
    with pytest.raises(sgl.Unsupported, match="priority"):
        backend.submit_generate(GenerateRequest("a", origin=Origin(priority=1)))


def test_a_library_that_writes_bos_itself_is_told_when_or_refused(folder):
    guidance, lmql = (adapter(kind, folder, None) for kind in (Guidance, Lmql))
    for backend in (guidance, lmql):
        assert backend.for_worker("a", True) == backend.for_worker("<s>a", False) == ("a", True)
    assert guidance.for_worker("a", False) == ("a", False)
    with pytest.raises(sgl.Unsupported, match="BOS"):
        lmql.for_worker("a", False)
