"""Builds the parts of an engine that do not depend on where its model runs."""

from importlib import metadata

import torch

from sglang_repro.protocol import SystemInfo
from sglang_repro.runtime.calls.constrained import Jumping
from sglang_repro.runtime.constrained.compiler import ConstraintCompiler
from sglang_repro.runtime.constrained.vocabulary import Vocabulary
from sglang_repro.runtime.devices import CPU, choose_dtype
from sglang_repro.runtime.intake import Intake
from sglang_repro.runtime.models.opened import OpenedModel
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.placement import Placement
from sglang_repro.runtime.vision.prompts import VisualPrompts
from sglang_repro.runtime.vision.towers import TOWERS


def load_vision(model: OpenedModel, options: EngineOptions, device: torch.device) -> VisualPrompts | None:
    tower_class = TOWERS.get(model.checkpoint.config["model_type"])
    if tower_class is None:
        return None
    model.checkpoint.open_weights()  # Fetches them.
    tower = tower_class(model.checkpoint, options.split_images)
    if device != CPU:
        tower.move_to(device, choose_dtype(options.dtype, device, model.config.stored_dtype))
    spelling = model.tokenizer.decode([tower.image_token], specials=True)
    return VisualPrompts(tower, spelling, caches=options.cache != "none")


def make_intake(
    model: OpenedModel, options: EngineOptions, kv_tokens: int, vision: VisualPrompts | None
) -> Intake:
    config, tokenizer = model.config, model.tokenizer
    compiler = ConstraintCompiler(
        lambda: Vocabulary(tokenizer.to_json(), config.vocabulary, config.eos_ids),
        caches=options.fsm_cache,
        in_background=not options.lockstep,
    )
    jumping = Jumping(options.jump_forward, retokenises=options.jump_tokens == "retokenize")
    return Intake(tokenizer, config, kv_tokens, compiler, jumping, vision)


def describe(model: OpenedModel, options: EngineOptions, placement: Placement) -> SystemInfo:
    random = ("The weights are random: the timings hold, and the outputs mean nothing.",)
    return SystemInfo(
        # A checkout can run without being installed.
        version=next((found.version for found in metadata.distributions(name="sglang-repro")), None),
        dtype=placement.dtype,
        kernels=placement.kernels,
        model=model.describe(),
        details={**placement.details, "kv_tokens": placement.kv_tokens},
        warnings=placement.warnings + random * (model.checkpoint.is_random and placement.kernels is not None),
        in_process=options.tp == 1 and not options.has_replicas,
    )
