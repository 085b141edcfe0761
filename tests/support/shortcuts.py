"""Work that libraries would repeat, or wait for, in hundreds of tests. None of it is ours to check."""

import asyncio
import pickle
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx2
from cachetools import cached
from huggingface_hub import constants
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from omegaconf import grammar_parser
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import hub

from tests.support.checkpoints import SMOLLM2


@contextmanager
def library_shortcuts():
    get_mode, load, downloads = (
        Hydra.get_mode,
        PreTrainedTokenizerFast.from_pretrained,
        constants.HF_HUB_CACHE,
    )
    Plugins.instance()  # It makes the classes of its sources anew.
    packages = SourcesRegistry.instance().resolve("pkg")
    read, pickled = packages._read_config, {}
    parse, load_once = cache(grammar_parser.parse), cache(load)

    def mode(hydra, config_name, overrides):
        """Hydra composes a config twice, the first time only for a mode that an experiment might set."""
        may_set = any("experiment" in one or "hydra" in one for one in overrides)
        return get_mode(hydra, config_name, overrides) if may_set else None

    def packaged_config(source, file):
        """Hydra edits what it has read, and unpickling is the quickest way to copy that."""
        if (key := (source.provider, str(file))) not in pickled:
            pickled[key] = pickle.dumps(read(source, file))
        return pickle.loads(pickled[key])

    def tokenizer(folder, **options):
        """A downloaded snapshot never changes."""
        return (load_once if Path(folder).is_relative_to(downloads) else load)(folder, **options)

    def asked_once(ask):
        """Of the real Hub, about the default model."""
        once = cached({}, key=lambda *given, **options: repr((given, options)))(ask)
        return lambda name, *more, **options: (
            once if (name, constants.HF_HUB_CACHE) == (SMOLLM2, downloads) else ask
        )(name, *more, **options)

    fast = SimpleNamespace(from_pretrained=tokenizer)
    loaders = SimpleNamespace(PreTrainedTokenizerFast=fast, AutoTokenizer=AutoTokenizer)
    quick = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 5)})
    with (
        mock.patch.object(Hydra, "get_mode", mode),
        mock.patch.object(packages, "_read_config", packaged_config),
        mock.patch("omegaconf._utils.parse", parse),
        mock.patch("omegaconf.base.parse", parse),
        mock.patch("sglang_repro.inputs.tokenizer.transformers", loaders),
        mock.patch("transformers.utils.hub.resolve_revision", asked_once(hub.resolve_revision)),
        mock.patch("transformers.utils.cached_file", asked_once(hub.cached_file)),
        mock.patch("httpx2._transports.default.create_ssl_context", cache(httpx2.create_ssl_context)),
        mock.patch("uvicorn.server.asyncio", quick),  # It polls for its own shutdown.
    ):
        yield
