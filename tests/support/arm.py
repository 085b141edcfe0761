"""The extension for aarch64, in a Python of its own under qemu-user, and used from this process."""

import itertools
import operator
import pickle
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sglang_repro.baselines.environments import built
from tests.support.emulation import compile_module

COMPILER, QEMU, LIBRARIES = "aarch64-linux-gnu-g++", "qemu-aarch64", "/usr/aarch64-linux-gnu"
MISSING_TOOLS = [tool for tool in (COMPILER, QEMU, "micromamba") if not shutil.which(tool)]
PYTHON = "python3.13"
KEYS = itertools.count(-1, -1)  # Of arrays. The server numbers its own objects upwards.
# Each build's flags, the oldest CPU that can run it, and what that CPU is to be offered.
ARM_BUILDS = {
    "portable": ([], "cortex-a53", ["portable"]),
    "neon_dot": (["-march=armv8.2-a+dotprod"], "cortex-a76", ["neon_dot", "portable"]),
}


def arm_python():
    python = "micromamba create -y -p ./env --platform linux-aarch64 -c conda-forge --no-pyc python=3.13"
    numpy = (
        f"python -m pip install --target env/lib/{PYTHON}/site-packages numpy=={np.__version__} --no-compile"
    )
    for_arm = "--platform manylinux_2_28_aarch64 --python-version 3.13 --only-binary :all:"
    return built("python-aarch64", [python.split(), f"{numpy} {for_arm}".split()]) / "env"


@contextmanager
def arm_module(build, folder):
    (flags, cpu, _), python = ARM_BUILDS[build], arm_python()
    headers = python / "include" / PYTHON
    file = compile_module(build, folder, COMPILER, "-O2", "-fopenmp", *flags, python_headers=headers)
    command = [QEMU, "-cpu", cpu, "-L", LIBRARIES, python / "bin" / PYTHON, "-P"]
    command += [Path(__file__).with_name("arm_server.py"), file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield Remote(server, 0)


class Remote:
    """Arrays are copied there for a call, and back after it, with those that its operands were made from."""

    def __init__(self, server, number, arrays=()):
        self._server, self._number, self._arrays = server, number, dict(arrays)

    def __getattr__(self, name):
        return self._ask(getattr, name)

    def __call__(self, *arguments):
        return self._ask(operator.call, *arguments)

    def __contains__(self, key):
        return self._ask(operator.contains, key)

    def __getitem__(self, key):
        return self._ask(operator.getitem, key)

    def _ask(self, function, *arguments):
        arrays = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, one):
                if isinstance(one, Remote):
                    arrays.update(one._arrays)
                    return one._number, None
                if isinstance(one, np.ndarray):
                    arrays[key := next(KEYS)] = one
                    return key, pickle.dumps(one.copy())
                return None

            def reducer_override(self, one):
                """The server lacks the classes of our named tuples."""
                return (tuple, (list(one),)) if isinstance(one, tuple) else NotImplemented

        Pickler(self._server.stdin).dump((function, (self, *arguments)))
        pickle.dump(list(arrays), self._server.stdin)
        self._server.stdin.flush()
        result, number, afterwards = pickle.load(self._server.stdout)
        for array, after in zip(arrays.values(), afterwards, strict=True):
            if array.tobytes() != after.tobytes():
                array[...] = after
        if isinstance(result, Exception):
            raise result
        return result if number is None else Remote(self._server, number, arrays)
