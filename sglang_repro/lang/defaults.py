"""What holds for every run of this process, and the calls that act on its default back end."""

from dataclasses import asdict, dataclass
from typing import Any, cast

from sglang_repro.protocol import Backend, System


@dataclass(slots=True)
class GlobalConfig:
    default_backend: Backend | None = None
    verbosity: int = 0
    """From 2, each run's text is printed at its end."""
    enable_precache_with_tracing: bool = True
    """Whether `run_batch` traces its program for a prefix to cache."""
    enable_parallel_encoding: bool = False
    """The default of a join's `splice_kv`."""


global_config = GlobalConfig()


def set_default_backend(backend: Backend | None) -> None:
    """Name the back end of the runs that are given none."""
    global_config.default_backend = backend


def flush_cache(backend: System | None = None) -> bool:
    """Empty the back end's prefix cache. Returns False if there is no back end."""
    if system := _given_or_default(backend):
        system.flush_cache()
    return system is not None


def get_server_info(backend: System | None = None) -> dict[str, Any] | None:
    """A back end's `info()` and `stats()`, as one dict."""
    if not (system := _given_or_default(backend)):
        return None
    info = system.info()
    return {"model_path": info.model.get("path"), **asdict(info), **system.stats()}


def _given_or_default(backend: System | None) -> System | None:
    return backend or cast(System | None, global_config.default_backend)
