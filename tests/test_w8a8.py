"""The 8-bit checkpoint for vLLM, which trusts that every matrix that it is not told to ignore is integers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from sglang_repro.baselines.w8a8 import convert
from tests.support.checkpoints import write_checkpoint


@pytest.mark.parametrize(
    ("family", "matrices_a_layer"), [("llama", 7), ("gpt_neox", 4), ("gpt2", 4), ("mixtral", 4 + 8 * 3)]
)
def test_every_matrix_of_the_layers_becomes_integers_whatever_its_name(tmp_path, family, matrices_a_layer):
    source = write_checkpoint(tmp_path / "source", family)
    convert(source, tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out"))
    (ignored,) = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert sum(one.dtype == torch.int8 for one in after.values()) == 2 * matrices_a_layer
    for name, weight in before.items():
        if weight.ndim == 2 and not re.match(ignored.removeprefix("re:"), name.removesuffix(".weight")):
            scales = after[f"{name}_scale"].T if family == "gpt2" else after[f"{name}_scale"]
            assert ((after[name] * scales - weight).abs() <= 0.501 * scales).all()
        else:
            assert torch.equal(after[name], weight)


def test_pickled_weights_convert_alike(tmp_path):
    source = write_checkpoint(tmp_path / "source")
    convert(source, tmp_path / "safe")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    convert(source, tmp_path / "pickled")
    (safe,), (pickled,) = ((tmp_path / name).glob("*.safetensors") for name in ("safe", "pickled"))
    assert safe.read_bytes() == pickled.read_bytes()


def test_stacked_experts_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="experts that are stacked"):
        convert(write_checkpoint(tmp_path / "source", "granitemoe"), tmp_path / "out")


def test_a_quantised_checkpoint_is_refused(tmp_path):
    convert(write_checkpoint(tmp_path / "source"), tmp_path / "once")
    with pytest.raises(SystemExit, match="quantised already"):
        convert(tmp_path / "once", tmp_path / "twice")
