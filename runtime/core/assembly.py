"""Builds the parts of an engine."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import torch

from sglang_repro.inputs.devices import CPU, choose_device, choose_dtype
from sglang_repro.protocol import Clock, SystemInfo
from sglang_repro.runtime.constrained.compiler import ConstraintCompiler
from sglang_repro.runtime.constrained.vocabulary import Vocabulary
from sglang_repro.runtime.core.engine_core import EngineCore
from sglang_repro.runtime.core.overlap import OverlapCore
from sglang_repro.runtime.features.drafting import DraftingCore
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.models.splice import can_move_kv
from sglang_repro.runtime.models.vision_towers import TOWERS
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.requests.generate import Decoding
from sglang_repro.runtime.requests.images import ImageInputs
from sglang_repro.runtime.requests.input_processor import InputProcessor
from sglang_repro.runtime.scheduling.schedule_batch import Runner
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.worker.placement import Placement, place


def open_core(model_path: str, **settings: Any) -> tuple[InputProcessor, EngineCore]:
    """An engine on one device without its thread, for a reader or an experiment to step by hand."""
    options = EngineOptions.from_dict(settings)
    model = open_model(model_path, options)
    device = choose_device(options.device)
    vision = load_vision(model, options, device)
    runner, placement = place(model, options, device, Shard.of(model.config))
    make_scheduler = partial(
        options.scheduler_factory(), placement.kv_tokens, device.type, layout=placement.layout
    )
    inputs = make_input_processor(model, options, placement.kv_tokens, vision)
    return inputs, make_core(options, replace(placement, runs_ahead=False), make_scheduler, runner, Clock())


def open_model(path: str, options: EngineOptions) -> OpenedModel:
    return OpenedModel(path, options.random_weights, options.shape, implementation=options.model_impl)


def make_core(
    options: EngineOptions,
    placement: Placement,
    make_scheduler: Callable[[], Scheduler],
    runner: Runner,
    clock: Clock,
) -> EngineCore:
    if options.draft == "lookup":  # A guess needs the last token, so it cannot run ahead.
        return DraftingCore(make_scheduler, runner, clock, device=placement.details["device"])
    return (OverlapCore if placement.runs_ahead else EngineCore)(make_scheduler, runner, clock)


def load_vision(model: OpenedModel, options: EngineOptions, device: torch.device) -> ImageInputs | None:
    if not model.sees_images:
        return None
    model.checkpoint.weight_files()  # Fetches them.
    tower = TOWERS[model.checkpoint.config["model_type"]](model.checkpoint, options.split_images)
    dtype = choose_dtype(options.dtype, device, model.config.stored_dtype, options.quantization)
    if device != CPU:
        tower.move_to(device, dtype)
    elif options.kernels in ("auto", "cpu") and (builds := runnable_builds()) and dtype != torch.float16:
        tower.run_on(CpuKernels(builds[0], dtype))
    spelling = model.tokenizer.decode([tower.image_token], specials=True)
    return ImageInputs(tower, spelling, caches=options.cache != "none")


def make_input_processor(
    model: OpenedModel, options: EngineOptions, kv_tokens: int, vision: ImageInputs | None
) -> InputProcessor:
    config, tokenizer = model.config, model.tokenizer
    compiler = ConstraintCompiler(
        lambda: Vocabulary(tokenizer.to_json(), config.vocabulary, config.eos_ids),
        caches=options.fsm_cache,
        in_background=not options.lockstep,
    )
    retokenises = options.jump_tokens == "retokenize"
    return InputProcessor(
        Decoding(tokenizer, config.eos_ids, compiler, options.jump_forward, retokenises),
        config,
        kv_tokens,
        vision,
        lora_names=tuple(options.lora_paths or ()),
        can_move_kv=can_move_kv(model.cls),
        seeds=None if options.sampling_seed is None else random.Random(int(options.sampling_seed)),
    )


def describe(model: OpenedModel, options: EngineOptions, placement: Placement) -> SystemInfo:
    # The bound on eviction learns the future from a run before the measured one.
    rehearses = {"rehearses": True} if options.eviction == "belady" else {}
    warnings = list(placement.warnings)
    if model.checkpoint.is_random and placement.kernels is not None:
        warnings.append("The weights are random: the timings hold, and the outputs mean nothing.")
    return SystemInfo(
        # A checkout can run without being installed.
        version=next((found.version for found in metadata.distributions(name="sglang-repro")), None),
        dtype=placement.dtype,
        kernels=placement.kernels,
        model=model.checkpoint.describe() | {"context_length": model.config.context_length},
        details={**placement.details, "kv_tokens": placement.kv_tokens, **rehearses},
        warnings=tuple(dict.fromkeys(warnings)),  # Each replica gives the same ones.
        in_process=options.tp == 1 and not options.has_replicas,
    )
