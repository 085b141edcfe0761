"""`python w8a8.py CHECKPOINT OUT`: a copy in the compressed-tensors format, which is how vLLM takes int8.

Weights are rounded with a scale for each output, and vLLM quantises activations by token as it runs. As in
its own recipe, the head stays as it is. That recipe also calibrates on data, for better quality at the same
speed.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from sglang_repro.inputs.checkpoint import Checkpoint

# Embeddings, the head, the routers of experts, and all that belongs to images.
KEPT = r".*(embed|\bw[tp]e$|lm_head|router|(\.|expert_)gate$|vision|visual|connector|projector)"
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
SCHEME = {
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}
SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
    "config_groups": {"all": SCHEME},
    "ignore": [f"re:{KEPT}"],
}


def convert(source: Path, out: Path) -> None:
    checkpoint = Checkpoint(str(source))
    if checkpoint.text_config.get("quantization_config"):
        sys.exit("this checkpoint is quantised already; for int8, name the model that it was made from")
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin*", "onnx"))
    (out / "config.json").write_text(json.dumps(checkpoint.config | {"quantization_config": SETTINGS}))
    is_transposed = checkpoint.config["model_type"] == "gpt2"
    for file in checkpoint.weight_files():
        tensors: dict[str, Tensor] = {}
        for name, tensor in load_state_dict(file).items():
            tensors |= _converted(name, tensor, is_transposed)
        save_file(tensors, out / f"{file.stem}.safetensors")


def _converted(name: str, tensor: Tensor, is_transposed: bool) -> dict[str, Tensor]:
    """vLLM takes any matrix that is not `KEPT` for integers, and would run on nonsense if it were not."""
    if tensor.ndim == 3 and re.search("experts|moe", name):
        sys.exit(f"this adapter makes no 8-bit checkpoint of experts that are stacked, as in {name}")
    if tensor.ndim != 2 or not name.endswith(".weight") or re.match(KEPT, name.removesuffix(".weight")):
        return {name: tensor.clone()}  # Tied tensors cannot be saved.
    scales = tensor.float().abs().amax(dim=0 if is_transposed else 1, keepdim=True).clamp(min=1e-30) / 127
    return {name: (tensor / scales).round().to(torch.int8), f"{name}_scale": scales.view(-1, 1)}


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
