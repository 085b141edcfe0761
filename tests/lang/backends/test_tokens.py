"""Another server gets our engine's tokens, and `select` scores only a choice's."""

import pytest

import sglang_repro as sgl
from sglang_repro.protocol import GenerateRequest, ScoreRequest
from tests.lang.backends.scripted_api import chunk, refusal, scripted_api
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer, write_checkpoint


@pytest.fixture(scope="module", params=[sentencepiece_tokenizer, byte_level_tokenizer])
def engine(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), make_tokenizer=request.param)
    with sgl.Engine(folder) as engine:
        engine.folder = str(folder)
        yield engine


def as_sglang(engine):
    """It must write a token, and decodes each token alone. A log-probability here is minus the token's id."""

    def choice(index, prompt):
        ids = engine.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        text = prompt if isinstance(prompt, str) else engine.tokenizer.decode(ids)
        tokens = [engine.tokenizer.decode([token], specials=True) for token in ids]
        logprobs = {"tokens": [*tokens, "so"], "token_logprobs": [None, *(-token for token in ids[1:]), 0]}
        return {"index": index, "text": f"{text} so", "logprobs": logprobs}

    def respond(body):
        if not body["max_tokens"]:
            return refusal(400, "max_tokens must be positive")
        return {"choices": [choice(*one) for one in enumerate(body["prompt"])]}

    return respond


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_select_scores_the_tokens_that_our_engine_does(engine, has_tokenizer):
    options = (" yes", " the right answer", "es", " 10", "  a", "é", " 日本", "\nno", ".")
    tokenizer = engine.folder if has_tokenizer else None
    with (
        scripted_api(as_sglang(engine)) as (url, _),
        sgl.OpenAI("m", base_url=url, tokenizer=tokenizer) as api,
    ):
        for context in ("The answer is", "The answer is ", "Answer: y", "The é"):
            request = ScoreRequest(context, options, add_special_tokens=not has_tokenizer)
            theirs, ours = (one.submit_score(request).result().options for one in (api, engine))
            assert [(one.context_tokens, [-token.logprob for token in one.logprobs]) for one in theirs] == [
                (one.context_tokens, [token.token for token in one.logprobs]) for one in ours
            ]


def test_a_template_alone_decides_on_bos(engine):
    calls = [(text, adds) for text in ("The fox", "<s>The fox", "<s> The fox") for adds in (True, False)]
    with (
        scripted_api(lambda _: chunk("ok", "stop")) as (url, bodies),
        sgl.OpenAI("m", base_url=url, tokenizer=engine.folder) as api,
    ):
        for text, adds in calls:
            api.submit_generate(GenerateRequest(text, add_special_tokens=adds)).result()
    prompts = [body["prompt"] for body in bodies]
    assert prompts[0] == "The fox"
    assert [engine.tokenizer.encode(one) if isinstance(one, str) else one for one in prompts] == [
        engine.tokenizer.encode(*call) for call in calls
    ]
