"""Transformers' class of an architecture, as a `Model`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig, refuse_settings, transformers_config
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.kernels import ON_GPU
from sglang_repro.runtime.kernels.batch import build_batch
from sglang_repro.runtime.kernels.operands import LayerPool, layer_cache
from sglang_repro.runtime.kernels.reference import Kernels
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.model import Model
from sglang_repro.runtime.models.on_transformers.loading import load_as_stored
from sglang_repro.runtime.models.on_transformers.packing import Packer
from sglang_repro.runtime.models.on_transformers.plug import PAGED, Plug, plug_in
from sglang_repro.runtime.models.on_transformers.precision import InFloat32, SameRounding
from sglang_repro.runtime.models.on_transformers.survey import Survey
from sglang_repro.runtime.models.on_transformers.tracing import Trace, Tracer
from sglang_repro.runtime.models.rope import refuse_changing_rope
from sglang_repro.runtime.scheduling.schedule_batch import Chunk

_log = logging.getLogger(__name__)

# The check at load cuts its texts here, so that most tokens find the one before them only in the KV pool.
CHECKED_CUTS = (0, 3, 4, 6, 7, 8)
# How far the logits may then be from Transformers', as a share of their spread.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class SurveyedConfig(ModelConfig):
    survey: Any = None


class TransformersModel(Model):
    implementation = "transformers"
    layer_types = (*Model.layer_types, "mlp", "moe")
    attention = mlp = None  # type: ignore[assignment]  # The class has its own layers.

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        whole = transformers_config(checkpoint)
        text = whole.get_text_config()
        # These act only on a long text, so neither the survey nor the check would see them.
        refuse_settings(vars(text), attention_chunk_size=None, attn_temperature_tuning=False)
        refuse_changing_rope(getattr(text, "rope_parameters", None) or {})
        # Such a class is causal until its caller marks the prompt, so the survey would pass it.
        if True in (vars(text).get("prefix_lm"), vars(text).get("use_bidirectional_attention")):
            raise ValueError("its attention is not causal over the prompt")
        cls.refuse_layers(getattr(text, "layer_types", None))
        for config in (whole, text):
            vars(config).pop("quantization_config", None)  # The weights come widened.
        with _refusing_failures("it fails on a few tokens"):
            survey = Survey(whole)
        first = survey.layers[0]
        return replace(
            SurveyedConfig.of(checkpoint),
            survey=survey,
            vocabulary=survey.vocabulary,
            mixers=tuple(survey.layers),
            heads=first.heads,
            kv_heads=first.kv_heads,
            head_size=first.head_size,
        )

    def __init__(self, load: Loader) -> None:
        assert isinstance(load.config, SurveyedConfig)
        survey: Survey = load.config.survey
        self._name = f"{survey.cls.__name__} (model_type={survey.config.model_type})"
        if not load.shard.is_whole:
            raise ValueError(
                f"tp above 1 is not implemented for model_impl=transformers, which runs {self._name}"
            )
        heads = {(one.heads, one.kv_heads, one.head_size) for one in survey.layers}
        if load.ops.name in ON_GPU and len(heads) > 1:  # Those kernels are built for one shape of heads.
            load = replace(load, ops=Kernels(load.ops.device, load.ops.dtype))
        self.config, self.ops, self.shard, self.heads = load.config, load.ops, load.shard, load.shard.heads
        with _refusing_failures(f"the checkpoint's tensors do not fit {self._name}, whose loader fails"):
            self._survey, self._root, self._plug = survey, load_as_stored(load, survey), Plug()
        self._body = self._root.get_submodule(survey.body)

        generator = torch.Generator().manual_seed(0)
        texts = torch.randint(self.config.vocabulary, (2, CHECKED_CUTS[-1]), generator=generator)
        # Where our products round, both sides of the check use them, so that it does not measure that.
        is_exact = self.ops.dtype == torch.float32 and self.ops.quantization == "none"
        ops = Kernels(self.ops.device) if is_exact else SameRounding(self.ops.device)
        if is_exact:
            with torch.no_grad(), InFloat32(), _refusing_failures(f"{self._name} fails in Transformers"):
                expected = self._whole_pass(ops, texts[1])
        Packer(load, survey, self._root, self._plug).pack()
        with torch.inference_mode():
            expected = expected if is_exact else self._whole_pass(ops, texts[1].to(ops.device))
            plug_in(self._root, PAGED, self._plug.attention)
            self._trace = self._traced()
            self._check(ops, texts.tolist(), expected.cpu())

    @property
    def equations(self) -> Trace | None:
        return self._trace

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Untraced, the class looks its tokens up itself, some in every layer. A float32 holds any id."""
        x: Tensor = self._root.get_input_embeddings()(tokens[None])[0] if self._trace else tokens[:, None]
        return x.float()

    def forward(
        self, x: Tensor, plan: Any, pool: Sequence[LayerPool], wanted_rows: Tensor | None = None
    ) -> Tensor:
        states = self._states(self.ops, x, plan, pool)
        return states if wanted_rows is None else states[wanted_rows]

    def logits(self, x: Tensor, ops: Kernels | None = None) -> Tensor:
        """The whole class runs with its body's answer given, so whatever it does to the logits is done."""
        self._body.forward = lambda *_, **__: self._survey.body_output(last_hidden_state=x[None].float())
        try:
            return self._whole_pass(ops or self.ops, x.new_zeros(len(x), dtype=torch.long))
        finally:
            del self._body.forward

    def _whole_pass(self, ops: Kernels, tokens: Tensor) -> Tensor:
        self._plug.connect(ops, ())
        logits: Tensor = self._root(tokens[None], use_cache=False, return_dict=True).logits[0]
        return logits

    def _states(
        self, ops: Kernels, x: Tensor, plan: Any, pool: Sequence[LayerPool], shifts: Tensor | int = 0
    ) -> Tensor:
        caches = [layer_cache(pool[at], plan, kind.reach) for at, kind in enumerate(self.config.caches)]
        if self._trace:
            return self._trace.forward(ops, x, caches)
        self._plug.connect(ops, caches)
        return self._run_body(x[:, 0], plan.positions + shifts)

    def _run_body(self, tokens: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": tokens[None].long(), "position_ids": positions[None].long()}
        states: Tensor = self._body(**inputs, use_cache=False, return_dict=True).last_hidden_state[0]
        return states

    def _traced(self) -> Trace | None:
        tracer = Tracer(self._root, self.config.context_length, self.ops.device)
        x = tracer.embedding(self.config.hidden_size)
        self._plug.connect(tracer, range(self.config.layers))
        try:
            with self._root.get_input_embeddings().register_forward_hook(lambda *_: x[None]):
                return tracer.finish(self._run_body(torch.ones_like(tracer.positions), tracer.positions))
        except Exception:  # If the fault is the model's, the check raises it again.
            _log.info("%s cannot be traced", self._name, exc_info=True)
            return None

    def _check(self, ops: Kernels, texts: list[list[int]], expected: Tensor) -> None:
        """The second text, in pieces and batched behind the first, must get the logits of one plain pass.

        The first lies at the end of the context, so that a rule which switches with the length shows.
        """
        length, states = len(expected), []
        pool = [torch.zeros(kind.pool_shape(2 * length), device=ops.device) for kind in self.config.caches]
        for start, end in pairwise(CHECKED_CUTS):
            chunks = [
                Chunk(text[start:end], start, slot_array(range(at, at + end)), start)
                for text, at in zip(texts, (0, length), strict=True)
            ]
            batch = build_batch(chunks, ops.device, share_prefixes=False)
            plan, tokens = ops.plan(batch), torch.tensor(batch.tokens, device=ops.device)
            is_first = torch.arange(len(tokens), device=ops.device) < batch.first_rows[1]
            shifts = is_first * (self.config.context_length - length)
            with _refusing_failures(f"{self._name} is not implemented: it fails on a batch"):
                rows = self._states(ops, self.embed(tokens, plan.positions), plan, pool, shifts)
            states.append(rows[batch.first_rows[1] :][: end - start])
        spread = (expected - expected.mean(dim=0)).std()  # What every position has alike proves nothing.
        errors = (self.logits(torch.cat(states), ops).cpu() - expected).std(dim=1) / spread
        error = errors.median()  # A rounding may send a token to another expert.
        _log.info("%s is off Transformers by %.2g", self._name, error)
        if not error <= TOLERANCE:
            raise ValueError(
                f"{self._name} is not implemented: in a batch, its logits differ from those of "
                f"Transformers' own forward pass by {error:.2g} of their spread. It may keep state outside "
                "attention, count positions in its own way, or change with the length of the text"
            )


@contextmanager
def _refusing_failures(what_fails: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A model's code may raise anything.
        raise ValueError(f"{what_fails}, with {type(error).__name__}: {error}") from error
