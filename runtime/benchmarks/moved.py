"""Released `python -m` paths whose modules have moved. All forwarding of old paths is here."""

import sys
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec

MOVED = {
    f"sglang_repro.runtime.{old}": f"sglang_repro.runtime.benchmarks.{new}"
    for old, new in {
        "constrained.benchmark": "constraints",
        "gpu_check": "gpu_check",
        "kernels.benchmark": "kernels",
        "parallel.benchmark": "router",
    }.items()
}


class _Forwarder(MetaPathFinder, InspectLoader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def get_source(self, name: str) -> str:
        return f"from {MOVED[name]} import *\nif __name__ == '__main__': main()"


def forward_old_paths() -> None:
    sys.meta_path.append(_Forwarder())
