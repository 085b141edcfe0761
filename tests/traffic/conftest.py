from functools import cache

import pytest

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.report.explanation import Explanation
from tests.support.checkpoints import SMOLLM2
from tests.support.logs import write_log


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
