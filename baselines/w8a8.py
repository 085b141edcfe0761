"""`python w8a8.py CHECKPOINT OUT`: a copy in the compressed-tensors format, which is how vLLM takes int8.

Weights are rounded with a scale for each output, and vLLM quantises activations by token as it runs. As in
its own recipe, the head stays as it is. That recipe also calibrates on data, for better quality at the same
speed.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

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
    "ignore": ["lm_head", "re:.*(vision|connector|projector).*"],
}


def convert(source: Path, out: Path) -> None:
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin", "onnx"))
    config = json.loads((source / "config.json").read_bytes())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": SETTINGS}))
    for file in source.glob("*.safetensors"):
        tensors = load_file(file)
        for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
            weight = tensors[name].float()
            tensors[f"{name}_scale"] = scale = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / 127
            tensors[name] = (weight / scale).round().to(torch.int8)
        save_file(tensors, out / file.name)


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
