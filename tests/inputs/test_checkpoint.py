"""Models by name, from a mirror on loopback that serves files and no listing."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from tokenizers import Tokenizer as TokenizerFile

import sglang_repro as sgl
from sglang_repro.baselines.workers.link import load_tokenizer
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM2, write_checkpoint
from tests.support.engines import greedy
from tests.support.hub import serving_hub


@pytest.fixture
def mirror(tmp_path, point_at):
    with serving_hub(tmp_path / "mirror") as hub:
        point_at(hub.url)
        yield hub


def tokens_of(model):
    with sgl.Engine(model) as engine:
        return engine.generate("The quick brown fox", greedy(5))["output_ids"], engine.info().model[
            "revision"
        ]


@pytest.mark.parametrize("layout", ["whole", "sharded", "pickled"])
def test_a_model_loads_from_a_mirror_then_from_the_cache_and_offline(
    layout, mirror, tiny_model, point_at, closed_port, pauses, monkeypatch
):
    folder = write_checkpoint(mirror.folder / "owner/tiny", shard="50KB" if layout == "sharded" else "1GB")
    if layout == "pickled":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    (folder / "model.onnx").write_text("not needed")
    expected = tokens_of(tiny_model)[0], "0" * 40
    assert tokens_of("owner/tiny") == expected
    assert sorted(mirror.downloaded) == sorted(
        f"owner/tiny/{f.name}" for f in folder.iterdir() if f.suffix != ".onnx"
    )
    point_at(closed_port)
    assert tokens_of("owner/tiny") == expected
    point_at(mirror.url)
    mirror.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (tokens_of("owner/tiny"), mirror.asked) == (expected, [])


def test_weights_are_not_fetched_for_a_model_that_is_refused(mirror):
    write_checkpoint(mirror.folder / "owner/tiny", hidden_act="gelu")
    with pytest.raises(ValueError, match="hidden_act"):
        sgl.Engine("owner/tiny", model_impl="native")
    assert not any("safetensors" in path for path in mirror.asked)


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (401, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "misspelt"),
        (404, "", "misspelt"),
        (403, "", "403.*misspelt"),
        (503, "", "unreachable"),
    ],
)
def test_a_refusal_is_one_line_that_says_which(status, code, said, mirror, pauses):
    mirror.refusal, mirror.error_code = status, code
    with pytest.raises(ValueError, match=rf"\Amodel 'owner/tiny' .*{said}.*\Z"):
        Checkpoint("owner/tiny")


def test_a_gated_model_may_show_its_config_and_keep_its_weights(mirror, tiny_model):
    folder = shutil.copytree(tiny_model, mirror.folder / "owner/tiny")
    checkpoint = Checkpoint("owner/tiny")
    (folder / "model.safetensors").unlink()
    mirror.refusal, mirror.error_code = 403, "GatedRepo"
    with pytest.raises(ValueError, match="is gated"):
        checkpoint.weight_files()


def test_no_hub_and_no_folder(point_at, closed_port, pauses, monkeypatch):
    point_at(closed_port)
    with pytest.raises(ValueError, match=r"\A.*unreachable.*refused.*\Z"):
        Checkpoint("owner/tiny")
    with pytest.raises(ValueError, match=r"\A.*is not a folder.*misspelt.*\Z"):
        Checkpoint("/no/such/folder")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="HF_HUB_OFFLINE is set"):
        Checkpoint("owner/tiny")


def test_every_system_gets_the_ids_of_the_checkpoints_own_file():
    checkpoint, text = Checkpoint(SMOLLM2), "Sizes:\n\n1.   25 kg"
    expected = TokenizerFile.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids
    assert len(expected) == 10
    assert (
        Tokenizer(checkpoint).encode(text) == load_tokenizer(str(checkpoint.folder)).encode(text) == expected
    )
