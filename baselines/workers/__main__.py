"""Starts a worker: `python -I workers NAME READ_FD WRITE_FD PACKAGE_FOLDER`."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType


def main() -> None:
    name, reading, writing, package = sys.argv[1:]
    # Empty stand-ins, since the real packages import what this environment lacks.
    for module, folder in (
        ("sglang_repro", Path(package)),
        ("sglang_repro.baselines", Path(package, "baselines")),
    ):
        sys.modules[module] = ModuleType(module)
        sys.modules[module].__path__ = [str(folder)]
    link = import_module("sglang_repro.baselines.workers.link").Link(int(reading), int(writing))
    import_module(f"sglang_repro.baselines.workers.on_{name}").serve(link, **link.settings)


if __name__ == "__main__":
    main()
