import pytest

from sglang_repro.runtime.constrained.grammar import grammar_tokenizer
from sglang_repro.runtime.constrained.vocabulary import Vocabulary
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint


@pytest.fixture(scope="session", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def either_model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), make_tokenizer=request.param)


@pytest.fixture(scope="session", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def either_vocabulary(request):
    tokenizer = request.param()
    vocabulary = Vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), frozenset([2]))
    return vocabulary, grammar_tokenizer(vocabulary)
