import shutil

import pytest

import sglang_repro as sgl
from sglang_repro.runtime.models import registry
from tests.support.checkpoints import edit_config
from tests.support.engines import assert_same_results, greedy


@pytest.fixture
def renamed(tiny_model, tmp_path, monkeypatch):
    """A Llama under a name that neither we nor Transformers know."""
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    edit_config(
        shutil.copytree(tiny_model, tmp_path / "own"), model_type="own", architectures=["OwnForCausalLM"]
    )
    return tmp_path / "own"


def test_a_users_class_runs_a_new_architecture(renamed, tiny_engine):
    class Own(sgl.Llama):
        pass

    with pytest.raises(ValueError, match=r"model_type=own.*register_model"):
        sgl.Engine(renamed)
    sgl.register_model("own", Own)
    with sgl.Engine(renamed) as engine:
        assert_same_results(
            *(e.generate(["The fox"], greedy(5), return_logprob=True) for e in (engine, tiny_engine))
        )
    with pytest.raises(ValueError, match="other processes can import"):
        sgl.Engine(renamed, tp=2)


@pytest.mark.parametrize("arguments", [("own", dict), ("own", "llama:Llama"), (sgl.Llama, "own")])
def test_what_is_no_model_is_refused(arguments):
    with pytest.raises(ValueError, match="subclass of Model"):
        sgl.register_model(*arguments)
