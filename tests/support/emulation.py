"""Compiles a build of the SIMD extension for a CPU that need not have its instructions."""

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


def emulated_module(build, folder):
    name, binding = f"emulated_{build}", Path(nanobind.__file__).parent
    includes = [Path(__file__).with_name("emulated"), nanobind.include_dir(), sysconfig.get_path("include")]
    includes.append(binding / "ext" / "robin_map" / "include")
    command = [
        "g++",
        "-std=c++17",
        "-O0",
        "-shared",
        "-fPIC",
        "-fopenmp",
        "-fvisibility=hidden",
        "-Wno-psabi",
    ]
    command += [f"-I{one}" for one in includes] + [f"-D__{feature}__" for feature in BUILDS[build]]
    command += [
        f"-DMODULE_NAME={name}",
        f"-DINSTRUCTIONS={name}",
        SOURCE,
        binding / "src" / "nb_combined.cpp",
    ]
    subprocess.run([*command, "-o", file := folder / f"{name}.so"], check=True)
    spec = importlib.util.spec_from_file_location(name, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
