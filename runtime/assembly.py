"""Loads a model, and builds the parts of an engine around it."""

import os
from importlib.metadata import version
from typing import NamedTuple

import torch

from sglang_repro.protocol import SystemInfo
from sglang_repro.runtime.calls.constrained import Jumping
from sglang_repro.runtime.constrained.compiler import ConstraintCompiler
from sglang_repro.runtime.constrained.vocabulary import Vocabulary
from sglang_repro.runtime.intake import Intake
from sglang_repro.runtime.kernels import choose_kernels
from sglang_repro.runtime.kernels.cpu import release_threads
from sglang_repro.runtime.models.checkpoint import Checkpoint
from sglang_repro.runtime.models.config import ModelConfig, load_config
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.runner import ModelRunner
from sglang_repro.runtime.text.tokenizer import Tokenizer
from sglang_repro.runtime.vision.prompts import VisualPrompts
from sglang_repro.runtime.vision.towers import TOWERS


class Parts(NamedTuple):
    intake: Intake
    runner: ModelRunner
    info: SystemInfo


def assemble(model_path: str, options: EngineOptions) -> Parts:
    kernels, warnings = choose_kernels(options.kernels)
    if options.random_weights and options.shape is not None:
        checkpoint = Checkpoint.of_shape(model_path, options.shape)
    else:
        checkpoint = Checkpoint(model_path, is_random=options.random_weights)
    if checkpoint.is_random:
        warnings.append("The weights are random: the timings hold, and the outputs mean nothing.")
    config, tokenizer = load_config(checkpoint), Tokenizer(checkpoint)
    _require_memory(checkpoint.name, config, bytes_each=4 if kernels.name == "reference" else 2)
    kv_tokens = options.kv_tokens or config.default_kv_tokens
    model = Llama(config, checkpoint.open_weights(), kernels)
    runner = ModelRunner(model, kv_tokens, tree_attention=options.tree_attention)

    vision = None
    if tower_class := TOWERS.get(checkpoint.config["model_type"]):
        tower = tower_class(checkpoint, options.split_images)
        spelling = tokenizer.decode([tower.image_token], specials=True)
        vision = VisualPrompts(tower, spelling, caches=options.cache != "none")
    compiler = ConstraintCompiler(
        lambda: Vocabulary(tokenizer.to_json(), config.vocabulary, config.eos_ids),
        caches=options.fsm_cache,
        in_background=not options.lockstep,
    )
    jumping = Jumping(options.jump_forward, retokenises=options.jump_tokens == "retokenize")
    release_threads()

    info = SystemInfo(
        version=version("sglang-repro"),
        dtype="float32",
        kernels=kernels.name,
        model={
            "path": checkpoint.name,
            "revision": checkpoint.revision,
            "context_length": config.context_length,
            "random_weights": checkpoint.is_random,
        },
        details={
            "device": "cpu",
            "instructions": kernels.instructions,
            "threads": torch.get_num_threads(),
            "kv_tokens": kv_tokens,
        },
        warnings=tuple(warnings),
    )
    return Parts(Intake(tokenizer, config, kv_tokens, compiler, jumping, vision), runner, info)


def _require_memory(name: str, config: ModelConfig, bytes_each: int) -> None:
    """Before any weights are fetched, and before the system would end the process without a word."""
    needed, present = config.parameters * bytes_each, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > present:
        raise ValueError(
            f"the weights of {name!r} need {needed / 1e9:.0f} GB, and this machine has {present / 1e9:.0f} GB"
        )
