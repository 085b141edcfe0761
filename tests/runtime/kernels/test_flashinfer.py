"""FlashInfer needs a GPU. Without one, its cascade is played by its documented meaning, in plain PyTorch."""

import os
import sys
import sysconfig
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from sglang_repro.inputs.devices import CPU, choose_device
from sglang_repro.runtime.kernels import gpu_kernels
from sglang_repro.runtime.kernels.agreement import require_agreement
from sglang_repro.runtime.kernels.operands import Heads

pytest.importorskip("triton")
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.gpu]
MODULE = "sglang_repro.runtime.kernels.gpu.on_flashinfer"


class Cascade:
    def __init__(self, levels, workspace, layout):
        assert (workspace.dtype, layout) == (torch.uint8, "NHD")
        self.depth = levels

    def plan(self, qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, window_left, **_):
        self.levels = list(zip(qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, strict=True))
        self.window = window_left + 1 or sys.maxsize
        assert len(self.levels) == self.depth

    def run(self, queries, cache):
        seen = [[] for _ in queries]
        for depth, (rows, bounds, pages) in enumerate(self.levels, 1):
            assert rows[-1] == len(queries)
            for (first, stop), (begin, end) in zip(
                pairwise(rows.tolist()), pairwise(bounds.tolist()), strict=True
            ):
                for row in range(first, stop):
                    hidden = (stop - 1 - row) * (depth == self.depth)  # Only the last level is causal.
                    seen[row] += pages[begin : end - hidden].tolist()[-self.window :]
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.stack(
            [
                attend(q[:, None], *(half[pages, 0].transpose(0, 1) for half in cache), enable_gqa=True)[:, 0]
                for q, pages in zip(queries, seen, strict=True)
            ]
        )


@pytest.mark.parametrize(("window", "depth"), [(2000, 2), (20, 1)])
def test_the_cascades_levels_give_the_references_attention(window, depth, monkeypatch):
    device = choose_device("auto")
    if device == CPU:
        monkeypatch.setitem(
            sys.modules, "flashinfer", SimpleNamespace(MultiLevelCascadeAttentionWrapper=Cascade)
        )
        monkeypatch.delitem(sys.modules, MODULE, raising=False)
    else:
        pytest.importorskip("flashinfer")
    monkeypatch.setenv("PATH", "/usr/bin:/bin:/usr/local/cuda/bin")
    kernels = gpu_kernels("flashinfer", heads := Heads(4, 2, 64), device, torch.float16)
    assert sysconfig.get_path("scripts") in os.get_exec_path()  # For its ninja.
    require_agreement(kernels, heads, seed=1, window=window, recurrent=depth == 1)
    assert [levels for levels, _ in kernels._cascades] == [depth]
