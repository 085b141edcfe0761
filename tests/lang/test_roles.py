import pytest
from PIL import Image
from transformers import AutoTokenizer

import sglang_repro as sgl
from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.checkpoint import DEFAULT_VISION_MODEL
from tests.support.backends import ScriptedBackend, generation
from tests.support.checkpoints import sentencepiece_tokenizer, write_checkpoint

# Each does what some real template does.
TEMPLATES = {
    "trims": "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}[end]{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}",
    "folds the system turn into the first user turn, and refuses it alone": (
        "{% if messages | length < 2 %}{{ raise_exception('no user') }}{% endif %}"
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.first %}{{ messages[0].content }}|"
        "{% endif %}{{ m.content }}]{% else %}{{ m.content }}.{% endif %}{% endfor %}"
    ),
    "marks only the last reply": "{% for m in messages %}<{{ m.role }}>"
    "{% if loop.last and m.role == 'assistant' %}(now){% endif %}{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>(now){% endif %}",
}


@sgl.function
def two_turns(s):
    s += sgl.system("Be brief.")
    s += sgl.user(" Name a colour. ")
    s += sgl.assistant(sgl.gen("first", 6))
    with s.user():
        s += "Another?"
    s += sgl.assistant_begin() + "Yes:" + sgl.gen("second", 6) + sgl.assistant_end()


def test_roles_follow_the_real_models_template(smollm2, smollm2_transformers):
    state = two_turns.run(backend=smollm2, temperature=0)
    messages, tokenizer = state.messages(), smollm2_transformers.tokenizer
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user", "assistant"]
    assert messages[-1]["content"] == "Yes:" + state["second"]
    assert state.text() == tokenizer.apply_chat_template(messages, tokenize=False)
    prompt = tokenizer.apply_chat_template(messages[:2], tokenize=False, add_generation_prompt=True)
    assert state["first"] == smollm2.generate(prompt, {"temperature": 0, "max_new_tokens": 6})["text"]
    assert state.get_meta_info("second")["cached_tokens"] >= state.get_meta_info("first")["prompt_tokens"]


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_a_template_may_rewrite_earlier_turns(source):
    template, backend = ChatTemplate(source, {}), ScriptedBackend(lambda _: generation(" red\n"))
    backend.render_chat = template.render
    state = two_turns.run(backend=backend)
    assert state.text() == template.render(state.messages(), False)
    assert backend.requests[1].prompt == template.render(state.messages()[:-1], True) + "Yes:"


def test_text_outside_roles_stays_where_it_was_written():
    @sgl.function
    def mixed(s):
        s += "a" + sgl.user("b") + "c"
        s += s.user("d")
        s.assistant(sgl.gen())
        s += "f"

    state = mixed.run(backend=ScriptedBackend(lambda _: generation("e")))
    assert state.text() == "a<user>b</>c<user>d</><assistant>e</>f"
    assert [message["content"] for message in state.messages()] == ["b", "d", "e"]


def test_one_bos_though_template_and_tokenizer_both_add_it(tmp_path):
    model = write_checkpoint(tmp_path, make_tokenizer=sentencepiece_tokenizer)
    assert AutoTokenizer.from_pretrained(model).encode("<s>a").count(1) == 2

    @sgl.function
    def chat(s):
        s += sgl.user("The fox") + sgl.assistant(sgl.gen("first"))
        forks = s.fork(2)
        forks += sgl.user("The dog") + sgl.assistant(sgl.gen("second"))
        forks.join()

    with sgl.Engine(model) as engine:
        state = chat.run(backend=engine, max_new_tokens=2, seed=0, return_logprob=True, logprob_start_len=0)
    for meta in (state.get_meta_info("first"), *state.get_meta_info("second")):
        ids = [token for _, token, _ in meta["input_token_logprobs"]]
        assert (ids[0], ids.count(1)) == (1, 1)


def test_a_chat_has_no_bos_unless_its_template_writes_one(tmp_path):
    model = write_checkpoint(tmp_path, make_tokenizer=sentencepiece_tokenizer)
    (model / "chat_template.jinja").write_text(TEMPLATES["trims"])

    @sgl.function
    def chat(s):
        s += sgl.user("The fox")
        forks = s.fork(2)
        forks += sgl.assistant(sgl.gen("reply", 1, return_logprob=True, logprob_start_len=0))
        s += sgl.assistant(sgl.select("choice", ["the", "dog"]))
        forks.join()

    judge, asked = AutoTokenizer.from_pretrained(model), [{"role": "user", "content": "The fox"}]
    expected = judge.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    with sgl.Engine(model) as engine:
        state = chat.run_batch([{}, {}], backend=engine)[0]
        assert [token for _, token, _ in state.get_meta_info("reply")[0]["input_token_logprobs"]] == expected
        # Nor had the hints or the select one: a plain prompt, which has, finds nothing.
        assert engine.generate("The fox", {"max_new_tokens": 1})["meta_info"]["cached_tokens"] == 0


def test_a_reply_ends_at_the_templates_end_of_turn_though_no_config_names_it(tmp_path):
    model = write_checkpoint(tmp_path)
    (model / "chat_template.jinja").write_text(TEMPLATES["trims"].replace("[end]", " <unk>\n"))
    with sgl.Engine(model) as engine:
        reply = engine.generate("[assistant]", {"logit_bias": {0: 100}, "max_new_tokens": 4})
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": 0}


def test_a_scope_holds_no_text_of_the_template():
    @sgl.function
    def scoped(s):
        s += sgl.user("Which?")
        with s.assistant(), s.var_scope("all"):
            s += "It is" + sgl.gen()

    backend = ScriptedBackend(lambda _: generation(" red"))
    backend.render_chat = ChatTemplate(
        "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}",
        {},
    ).render
    assert scoped.run(backend=backend)["all"] == "It is red"


def test_a_real_vision_model_names_a_colour(tmp_path):
    colours = ["Red", "Green", "Blue", "Yellow", "Purple"]
    Image.new("RGB", (64, 64), "red").save(tmp_path / "square.png")

    @sgl.function
    def name(s):
        s += sgl.user(sgl.image(tmp_path / "square.png") + "What color is this image? Answer with one word.")
        forks = s.fork(2)
        forks += [
            sgl.assistant(sgl.select("colour", colours)),
            sgl.assistant(sgl.gen("colour", regex="|".join(colours))),
        ]
        forks.join()

    with sgl.Engine(DEFAULT_VISION_MODEL, split_images=False, kv_tokens=512) as engine:
        assert name.run(backend=engine, temperature=0)["colour"] == ["Red", "Red"]


@pytest.mark.parametrize(
    ("expression", "cause"),
    [(sgl.user(sgl.system("a")), "cannot begin inside"), (sgl.user_end(), "no user turn to end")],
)
def test_roles_must_nest_properly(expression, cause):
    with pytest.raises(ValueError, match=cause):
        sgl.function(lambda s: s.__iadd__(expression)).run(backend=ScriptedBackend())


def test_a_model_without_a_template_says_so(tmp_path):
    (write_checkpoint(tmp_path) / "chat_template.jinja").unlink()
    with sgl.Engine(tmp_path) as engine, pytest.raises(sgl.Unsupported, match="no chat template"):
        two_turns.run(backend=engine)
