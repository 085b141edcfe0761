"""Compiles the SIMD extension anew: for other instructions, or by other compilers."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import nanobind

SOURCE = Path(__file__).parents[2] / "runtime" / "kernels" / "native" / "module.cpp"
BUILDS = {
    "avx2": ["AVX2"],
    "avx2_vnni": ["AVX2", "AVXVNNI"],
    "avx512": ["AVX2", "AVX512F"],
    "avx512_vnni": ["AVX2", "AVX512F", "AVX512VNNI"],
    "avx512_bf16": ["AVX2", "AVX512F", "AVX512VNNI", "AVX512BF16"],
    "amx": ["AVX2", "AVX512F", "AVX512VNNI", "AVX512BF16", "AMX_BF16"],
}


def compile_module(name, folder, compiler, *flags, python_headers=None):
    binding = Path(nanobind.__file__).parent
    includes = [nanobind.include_dir(), binding / "ext" / "robin_map" / "include"]
    includes.append(python_headers or sysconfig.get_path("include"))
    command = [
        compiler,
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-ffp-contract=fast",
        *flags,
    ]
    command += [f"-I{one}" for one in includes] + [f"-DMODULE_NAME={name}", f"-DINSTRUCTIONS={name}"]
    sources = [SOURCE, binding / "src" / "nb_combined.cpp"]
    subprocess.run([*command, *sources, "-o", file := folder / f"{name}.so"], check=True)
    return file


def imported(file):
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def emulated_module(build, folder):
    """For a CPU that need not have the build's instructions."""
    flags = ["-O0", "-fopenmp", "-Wno-psabi", f"-I{Path(__file__).with_name('emulated')}"]
    flags += [f"-D__{feature}__" for feature in BUILDS[build]]
    return imported(compile_module(f"emulated_{build}", folder, "g++", *flags))
