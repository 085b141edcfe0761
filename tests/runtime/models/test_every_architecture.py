"""Each causal architecture of Transformers is right or refused, and the manual lists those that are right."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.architectures import assert_right, small_engine, write_architecture

MANUAL = (Path(__file__).parents[3] / "docs/models.md").read_text()
TABLE = MANUAL.partition("## Architectures that are checked")[2].partition("\n## ")[0]
# By `model_type`: whether its layers are traced.
LISTED = {
    name: kind == "Traced"
    for kind, names in re.findall(r"^\| (Traced|Not traced) \|(.*)", TABLE, re.MULTILINE)
    for name in re.findall("`(.+?)`", names)
}


def test_the_manual_lists_60_or_more():
    assert len(LISTED.keys() & MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()) >= 60


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_it_is_right_or_refused_by_name(model_type, tmp_path, caplog):
    judge = refusal = None
    with suppress(*() if model_type in LISTED else (Exception,)):
        unproven = write_architecture(tmp_path, model_type, torch.bfloat16)
        unproven.logprobs([3, 4, 5], 1)
        judge = unproven
    if judge is None:
        pytest.skip(f"no tiny {model_type} runs in Transformers itself")
    try:
        with caplog.at_level("INFO", "sglang_repro"):
            engine = small_engine(tmp_path, model_impl="transformers")
    except ValueError as error:
        refusal = str(error)
    if refusal:
        assert model_type not in LISTED, refusal
        assert f"model_type={model_type}) is not implemented" in refusal
    else:
        with engine:
            assert_right(engine, judge)
        assert LISTED.get(model_type) in (None, "cannot be traced" not in caplog.text)
