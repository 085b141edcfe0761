"""The formats that weights can be held in, by their name under `quantization`. Each is a `Matrix`."""

from sglang_repro.runtime.kernels.formats.dense import Dense
from sglang_repro.runtime.kernels.formats.int4 import Int4
from sglang_repro.runtime.kernels.formats.int8 import Int8
from sglang_repro.runtime.kernels.operands import Format

FORMATS: dict[str, Format] = {"none": Dense, "int8": Int8, "int4": Int4}
