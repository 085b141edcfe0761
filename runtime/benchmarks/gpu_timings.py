"""The four targets of the GPU path, each as a ratio within one run. Prompts are random token ids."""

import gc
import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sglang_repro.runtime.engine import Engine


class Sizes(NamedTuple):
    layers: int
    heads: int
    head_size: int
    mlp: int
    vocabulary: int
    requests: int
    prefix: int
    outputs: int
    subjects: int
    questions: int
    """In each subject. With 5 shots of 600 tokens in all and 90 for a question, this is MMLU's shape."""
    shots: int
    question: int


FULL = Sizes(32, 32, 128, 11008, 32000, 128, 2000, 64, subjects=10, questions=137, shots=600, question=90)
TINY = Sizes(1, 2, 16, 32, 256, 2, 20, 2, subjects=1, questions=2, shots=6, question=2)
# Without a cache every request costs the same, so a few give the rate.
UNCACHED_SAMPLE = 64


class Run(NamedTuple):
    seconds: float
    hit_rate: float
    operations: int
    bytes: int


def write_checkpoint(folder: Path, sizes: Sizes) -> Path:
    """A config and a tokenizer of single bytes, so that nothing has to be fetched."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = {
        "model_type": "llama",
        "dtype": "float16",
        "vocab_size": sizes.vocabulary,
        "hidden_size": sizes.heads * sizes.head_size,
        "intermediate_size": sizes.mlp,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "max_position_embeddings": 4096,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def measure(model: Path, kernels: str, sizes: Sizes) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(256), k=count)

    prefix, subjects = tokens(sizes.prefix), [tokens(sizes.shots) for _ in range(sizes.subjects)]
    sharing = [prefix + tokens(8) for _ in range(sizes.requests)]
    mmlu = [shots + tokens(sizes.question) for shots in subjects for _ in range(sizes.questions)]

    with _engine(model, kernels) as engine:
        ceilings = engine.ceilings()
        assert ceilings is not None
        setup = {
            "ceilings": vars(ceilings),
            "system": engine.info().details,
            "warnings": engine.info().warnings,
        }
        one = _run(engine, [tokens(8)], 4 * sizes.outputs)
        yield (
            _timing("Decoding, over the bandwidth", one.bytes / one.seconds / ceilings.bytes_per_s, 0.7, one)
            | setup
        )
        long = _run(engine, [tokens(sizes.prefix // 2) for _ in range(sizes.requests // 8 or 1)], 1)
        yield _timing(
            "Prefill, over the matrix rate",
            long.operations / long.seconds / ceilings.operations_per_s,
            0.6,
            long,
        )
        together, cached = _run(engine, sharing, sizes.outputs), _run(engine, mmlu, 1)
    with _engine(model, kernels, tree_attention=False) as engine:
        apart = _run(engine, sharing, sizes.outputs)
    yield _timing(
        "Shared-prefix over plain attention", apart.seconds / together.seconds, 1.6, together, apart
    )
    with _engine(model, kernels, cache="none") as engine:
        uncached = _run(engine, sample := mmlu[:UNCACHED_SAMPLE], 1)
    speed_up = (uncached.seconds / len(sample)) / (cached.seconds / len(mmlu))
    yield _timing("MMLU's shape, over no cache", speed_up, 0.9 / (1 - cached.hit_rate), cached, uncached)


@contextmanager
def _engine(model: Path, kernels: str, **settings: Any) -> Iterator[Engine]:
    gc.collect()  # The last engine's pool.
    with Engine(model, kernels=kernels, dtype="float16", random_weights=True, **settings) as engine:
        if engine.info().kernels != kernels:
            raise SystemExit(f"error: {engine.info().warnings[0]}")
        yield engine


def _run(engine: Engine, prompts: list[list[int]], outputs: int) -> Run:
    """After a warm-up in which kernels are compiled, and from a cold cache."""
    settings = {"temperature": 0, "ignore_eos": True, "max_new_tokens": outputs}
    if engine.info().details["device"] == "cuda":
        engine.generate(
            input_ids=prompts[:16], sampling_params=settings | {"max_new_tokens": min(outputs, 4)}
        )
    engine.flush_cache()
    stop, started = engine.record_steps(), time.perf_counter()
    usage = [result["meta_info"] for result in engine.generate(input_ids=prompts, sampling_params=settings)]
    seconds, spans = time.perf_counter() - started, stop()
    hit_rate = sum(one["cached_tokens"] for one in usage) / sum(one["prompt_tokens"] for one in usage)
    return Run(seconds, hit_rate, sum(span.operations for span in spans), sum(span.bytes for span in spans))


def _timing(name: str, value: float, target: float, *runs: Run) -> dict[str, Any]:
    return {"name": name, "value": value, "target": target, "runs": [run._asdict() for run in runs]}
