"""Compiles each launch that the Triton kernels make, with its real arguments, for GPUs that are not here."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.kernels.agreement import require_agreement
from sglang_repro.runtime.kernels.gpu.on_triton import TritonKernels
from sglang_repro.runtime.kernels.operands import Heads

# Every target gets the largest tiles. With --all, each also gets the other shapes.
LARGEST = (Heads(32, 8, 128), torch.float16, False)
OTHERS = {80: [], 86: [(Heads(9, 3, 64), torch.bfloat16, True)], 90: []}
ALL = [(Heads(32, 32, size), dtype, True) for size in (64, 128) for dtype in (torch.float16, torch.bfloat16)]


def compile_launches(capability, heads, dtype, head_norms):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)

    def compile_only(kernel, *args, grid, warmup, **keywords):
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = binder(*args, **keywords)
        options, *source = kernel._pack_args(backend, keywords, bound, specialisation, options)
        binary = triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)
        assert binary.asm["cubin"]
        print(json.dumps({"target": capability, "kernel": kernel.__name__, "shared": binary.metadata.shared}))

    JITFunction.run = compile_only
    kernels = TritonKernels(heads, CPU, dtype)
    kernels._is_roomy = capability != 86  # As it would find on that GPU.
    try:
        require_agreement(kernels, heads, seed=1, head_norms=head_norms, odd_scoring=head_norms)
    except ArithmeticError:
        return
    raise AssertionError("nothing ran, and yet the results were right")


if __name__ == "__main__":
    for capability, others in OTHERS.items():
        for case in [LARGEST, *others, *ALL * ("--all" in sys.argv)]:
            compile_launches(capability, *case)
