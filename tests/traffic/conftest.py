from functools import cache

import pytest
from transformers.utils import hub

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.report.explanation import Explanation
from tests.support.checkpoints import SMOLLM2
from tests.support.logs import write_log


def once_for_smollm2(ask):
    asked = cache(ask)
    return lambda name, *more, **options: (asked if name == SMOLLM2 else ask)(name, *more, **options)


ASKED_ONCE = {
    "transformers.utils.hub.resolve_revision": once_for_smollm2(hub.resolve_revision),
    "transformers.utils.cached_file": once_for_smollm2(hub.cached_file),
}


@pytest.fixture(autouse=True)
def _quiet_hub(monkeypatch):
    """Each command would ask the Hub for the same files again."""
    for name, ask in ASKED_ONCE.items():
        monkeypatch.setattr(name, ask)


@pytest.fixture(scope="session")
def tokenizer():
    tokenizer = Tokenizer(Checkpoint(SMOLLM2))
    tokenizer.spelling = cache(tokenizer.spelling)  # It would take most of each explanation's time.
    return tokenizer


@pytest.fixture
def explain(tmp_path, tokenizer):
    def explain(records, constants=(), by=None, **options):
        explanation = Explanation(tokenizer, **options)
        explanation.read(
            Trace(write_log(tmp_path / "log", records) if type(records) is list else records, by=by)
        )
        result = explanation.result(constants, is_split=bool(by))
        assert sum(result["tokens_by_cause"].values()) == result["prompt_tokens"] or not result["engine"]
        return result

    return explain
