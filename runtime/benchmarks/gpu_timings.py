"""The targets of the GPU path, most as a ratio within one run. Prompts are random token ids."""

import gc
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sglang_repro.inputs.devices import choose_device
from sglang_repro.runtime.benchmarks.planning import time_planning
from sglang_repro.runtime.engine import Engine
from sglang_repro.runtime.worker.threads import use_threads

Row = dict[str, Any]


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
    rounds: int = 3


FULL = Sizes(32, 32, 128, 11008, 32000, 128, 2000, 64, subjects=10, questions=137, shots=600, question=90)
TINY = Sizes(1, 2, 16, 32, 256, 2, 20, 2, subjects=1, questions=2, shots=6, question=2, rounds=1)
# Without a cache every request costs the same, so a few give the rate.
UNCACHED_SAMPLE = 64


class Run(NamedTuple):
    seconds: float
    hit_rate: float
    operations: int
    bytes: int
    graph_share: float
    """Of its passes, those that were replayed."""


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


def time_planning_a_step(kernels: str, sizes: Sizes) -> Iterator[Row]:
    use_threads(1)
    requests, device = 2 * sizes.requests, choose_device("auto")
    rounds = [
        sum(time_planning(requests, sizes.prefix, 2 * sizes.outputs, shared=False, device=device))
        for _ in range(sizes.rounds)
    ]
    yield _timing("Planning a step, in ms on the host", rounds, 2) | {"is_limit": True}


def time_rates(kernels: str, sizes: Sizes) -> Iterator[Row]:
    with open_engine(kernels, sizes) as engine:
        ceilings = engine.ceilings()
        assert ceilings is not None
        setup = {"ceilings": vars(ceilings), "system": engine.info().details}
        one = _runs(engine, random_prompts(1, 8), 4 * sizes.outputs, sizes)
        shares = [run.bytes / run.seconds / ceilings.bytes_per_s for run in one]
        row = _timing("Decoding, over the bandwidth", shares, 0.7, one)
        yield row | setup | {"warnings": engine.info().warnings}
        long = _runs(engine, random_prompts(sizes.requests // 8 or 1, sizes.prefix // 2), 1, sizes)
        shares = [run.operations / run.seconds / ceilings.operations_per_s for run in long]
        yield _timing("Prefill, over the matrix rate", shares, 0.6, long)


def time_shared_prefix(kernels: str, sizes: Sizes) -> Iterator[Row]:
    prefix, *_ = ends = random_prompts(sizes.requests, sizes.prefix)
    prompts = [prefix + end[-8:] for end in ends]
    with open_engine(kernels, sizes) as engine:
        shared = _runs(engine, prompts, sizes.outputs, sizes)
    with open_engine(kernels, sizes, tree_attention=False) as engine:
        plain = _runs(engine, prompts, sizes.outputs, sizes)
    speed_ups = [slow.seconds / fast.seconds for fast, slow in zip(shared, plain, strict=True)]
    yield _timing("Shared-prefix over plain attention", speed_ups, 1.6, shared + plain)


def time_cache(kernels: str, sizes: Sizes) -> Iterator[Row]:
    prompts = random_prompts(sizes.subjects * sizes.questions, sizes.shots + sizes.question)
    mmlu = [
        prompts[n // sizes.questions][: sizes.shots] + own[sizes.shots :] for n, own in enumerate(prompts)
    ]
    with open_engine(kernels, sizes) as engine:
        cached = _runs(engine, mmlu, 1, sizes)
    with open_engine(kernels, sizes, cache="none") as engine:
        uncached = _runs(engine, sample := mmlu[:UNCACHED_SAMPLE], 1, sizes)
    speed_ups = [
        (slow.seconds / len(sample)) / (fast.seconds / len(mmlu))
        for fast, slow in zip(cached, uncached, strict=True)
    ]
    yield _timing("MMLU's shape, over no cache", speed_ups, 0.9 / (1 - cached[0].hit_rate), cached + uncached)


def random_prompts(count: int, length: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(256), k=length) for _ in range(count)]


@contextmanager
def open_engine(kernels: str, sizes: Sizes, **settings: Any) -> Iterator[Engine]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(
            write_checkpoint(Path(folder), sizes),
            kernels=kernels,
            dtype="float16",
            random_weights=True,
            **settings,
        ) as engine,
    ):
        if engine.info().kernels != kernels:
            raise RuntimeError(engine.info().warnings[0])
        gc.freeze()  # As the harness and the server do: a full collection would take 0.2 s.
        yield engine
        gc.unfreeze()


def _runs(engine: Engine, prompts: list[list[int]], outputs: int, sizes: Sizes) -> list[Run]:
    """After a warm-up in which kernels are compiled."""
    if engine.info().details["device"] == "cuda":
        _run(engine, prompts[:16], min(outputs, 4))
    return [_run(engine, prompts, outputs) for _ in range(sizes.rounds)]


def _run(engine: Engine, prompts: list[list[int]], outputs: int) -> Run:
    """From a cold cache."""
    settings = {"temperature": 0, "ignore_eos": True, "max_new_tokens": outputs}
    engine.flush_cache()
    before, stop, started = engine.stats(), engine.record_steps(), time.perf_counter()
    usage = [result["meta_info"] for result in engine.generate(input_ids=prompts, sampling_params=settings)]
    seconds, spans = time.perf_counter() - started, stop()
    hit_rate = sum(one["cached_tokens"] for one in usage) / sum(one["prompt_tokens"] for one in usage)
    passes = Counter(engine.stats()) - Counter(before)
    work = sum(span.operations for span in spans), sum(span.bytes for span in spans)
    return Run(seconds, hit_rate, *work, passes["graph_passes"] / passes["forward_passes"])


def _timing(name: str, rounds: list[float], target: float, runs: Sequence[Run] = ()) -> Row:
    figures = {"value": median(rounds), "rounds": rounds, "target": target}
    return {"name": name, **figures, "runs": [run._asdict() for run in runs]}
