"""What the Hydra commands share: a failure is one line and a non-zero exit."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sglang_repro.harness.measure.interrupts import raise_on_stop_signals
from sglang_repro.protocol import BackendError
from sglang_repro.results.secrets import without_secrets

EXIT_INTERRUPTED = 130


def run_command(command: Callable[[], None], bad_input_status: int = 1) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise, instead of printing a report of its own.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # Else each of its retries is two lines.
    # Since Python 3.14 argparse formats an option's help as it is added, and one of Hydra's is no string.
    argparse.ArgumentParser._check_help = lambda parser, action: None  # type: ignore[attr-defined]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A report quotes text that the locale may not have.
        sys.stdout.reconfigure(errors="backslashreplace")
    raise_on_stop_signals()
    try:
        with exit_on_bad_input(bad_input_status), _configs_without_secrets():
            command()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(EXIT_INTERRUPTED) from None


@contextmanager
def exit_on_bad_input(status: int = 1) -> Iterator[None]:
    """Any other error keeps its traceback, and so do these under SGLANG_REPRO_TRACEBACK=1."""
    try:
        yield
    except (ValueError, OSError, BackendError, HydraException, OmegaConfBaseException) as error:
        if os.environ.get("SGLANG_REPRO_TRACEBACK") == "1":
            raise
        print(f"error: {without_secrets(_one_line(error))}", file=sys.stderr)
        raise SystemExit(status) from None


@contextmanager
def _configs_without_secrets() -> Iterator[None]:
    """Hydra has no hook for what it saves or prints of a config, but all of that goes through `to_yaml`."""
    to_yaml = OmegaConf.to_yaml

    def cleaned(config: Any, *, resolve: bool = False, sort_keys: bool = False) -> str:
        settings = OmegaConf.to_container(config, resolve=resolve, enum_to_str=True)
        return to_yaml(without_secrets(settings), sort_keys=sort_keys)

    OmegaConf.to_yaml = staticmethod(cleaned)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        OmegaConf.to_yaml = staticmethod(to_yaml)  # type: ignore[method-assign]


def _one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return f"{group}={name} is not known; choose {', '.join(error.options)}"
    if unknown := re.match(r"Could not override '(.+?)'\.", first_line):
        return f"unknown override {unknown[1]!r}; --cfg job lists the settings"
    if isinstance(error, HydraException) and error.__cause__:
        return f"{first_line}: {_one_line(error.__cause__)}"
    if isinstance(error, OverrideParseException):
        quoted = "key=\"'a value with ~, =, brackets or accents'\""
        return f"cannot read {error.override}; an override is key=value, or {quoted}"
    if isinstance(error, OmegaConfBaseException):
        return first_line
    return " ".join(str(error).split())
