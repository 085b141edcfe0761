import base64
from types import SimpleNamespace

import httpx2
import pytest
import torch
import transformers
from PIL import Image

import sglang_repro as sgl
from sglang_repro.inputs.images import data_url
from tests.support.chats import scripting
from tests.support.engines import assert_nothing_held
from tests.support.servers import scripted_server, serving
from tests.support.vision import (
    SMOLVLM,
    assert_greedy,
    noise,
    saved,
    tile_processor,
    write_video,
    write_vision_checkpoint,
)

GREEDY = {"temperature": 0, "ignore_eos": True, "return_logprob": True}


@sgl.function
def ask(s, pictures, question="What is this?"):
    s += sgl.user(pictures + question)
    s += sgl.assistant(sgl.gen("answer", 12, **GREEDY))


def prompt_for(processor, *kinds, question="What is this?"):
    content = [*({"type": kind} for kind in kinds), {"type": "text", "text": question}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


@pytest.fixture
def engine(tiny_vision_model):
    with sgl.Engine(tiny_vision_model) as started:
        yield started


@pytest.mark.parametrize("family", ["llava", "llava_next", "llava_next_video"])
def test_images_as_in_transformers_cold_warm_and_in_chunks(family, tmp_path):
    model, processor = write_vision_checkpoint(tmp_path, family)
    images = [noise(0), noise(1, (25, 90))]
    inputs = processor(images=images, text=prompt_for(processor, "image", "image"), return_tensors="pt")
    for step_tokens in (512, 7):
        with sgl.Engine(tmp_path, step_tokens=step_tokens) as engine:
            for _ in range(2):
                state = ask.run(sgl.image(images[0]) + sgl.image(images[1]), backend=engine)
                assert_greedy(model, inputs, state.get_meta_info("answer"))


def test_a_chat_gets_the_processors_bos_and_a_text_can_go_without(engine):
    processor = transformers.AutoProcessor.from_pretrained(engine.info().model["path"])
    text = prompt_for(processor)
    ids = tuple(processor.tokenizer.encode(text))
    assert ids[0] == processor.tokenizer.bos_token_id
    bare = sgl.GenerateRequest(text, sgl.SamplingParams(1), add_special_tokens=False)
    assert engine.submit_generate(bare).result().prompt_ids == ids[1:]
    with (
        serving(engine) as url,
        sgl.RuntimeEndpoint(url) as ours,
        sgl.OpenAI("m", base_url=f"{url}/v1") as api,
    ):
        for backend in (engine, ours, api):
            assert ask.run("", backend=backend).get_meta_info("answer")["prompt_tokens"] == len(ids)


def test_video_frames_as_in_transformers(tmp_path):
    """Transformers' video processor needs torchvision, so its image processor cuts the frames here."""
    model, processor = write_vision_checkpoint(tmp_path, "llava_next_video")
    frames, image = [noise(seed) for seed in range(3)], noise(9)
    text = prompt_for(processor, "image", "video").replace("<video>", "<video>" * 3 * 4)
    inputs = dict(processor(images=[image], text=text, return_tensors="pt"))
    inputs["pixel_values_videos"] = tile_processor()(frames, return_tensors="pt")["pixel_values"][None]
    with sgl.Engine(tmp_path) as engine:
        state = ask.run(sgl.video(frames, 3) + sgl.image(image), backend=engine)
    assert_greedy(model, inputs, state.get_meta_info("answer"))


@pytest.mark.parametrize("splits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_smolvlms_answers_on_photographs_are_transformers(splits, request, data_dir):
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, dtype=torch.float32, use_kernels=False
    ).eval()
    processor, paths = (
        transformers.AutoProcessor.from_pretrained(SMOLVLM),
        sorted((data_dir / "images").iterdir()),
    )
    paths = sorted(paths, key=lambda path: path.stem != "chelsea")[
        : request.config.getoption("--photographs")
    ]
    with sgl.Engine(SMOLVLM, split_images=splits, dtype="float32") as engine:
        states = ask.run_batch([[sgl.image(path)] for path in paths], backend=engine)
    for path, state in zip(paths, states, strict=True):
        text = prompt_for(processor, "image")
        inputs = processor(
            images=[Image.open(path)], text=text, do_image_splitting=splits, return_tensors="pt"
        )
        assert_greedy(model, inputs, state.get_meta_info("answer"))
    assert "cat" in states[0]["answer"].lower()


def test_an_image_is_shared_by_its_content_and_encoded_once(engine):
    def cached(image, question):
        return ask.run(sgl.image(image), question, backend=engine).get_meta_info("answer")["cached_tokens"]

    cold, same, other = cached(noise(0), "Who?"), cached(noise(0), "Why?"), cached(noise(1), "Who?")
    assert cold == 0
    assert other + 40 < same
    engine.generate("Another start: <image>", {"max_new_tokens": 1}, image_data=noise(0))
    assert engine.stats()["encoded_pictures"] == 2
    assert_nothing_held(engine)
    assert (cached(noise(0), "Who?"), engine.stats()["encoded_pictures"]) == (0, 3)


def test_forks_select_and_constraints_after_an_image_on_every_back_end(engine):
    @sgl.function
    def inspect(s, selects):
        s += sgl.user(sgl.image(noise(0)) + sgl.video([noise(1), noise(2)]) + "Well?")
        forks = s.fork(2)
        forks += [sgl.assistant(sgl.gen("x", regex="a[bc]{3}")), sgl.assistant(sgl.gen("x", 3))]
        forks.join()
        s += sgl.assistant(sgl.select("y", [" the dog", " yes"])) if selects else ""

    expected = inspect.run(True, backend=engine, temperature=0)
    assert engine.stats()["encoded_pictures"] == 2
    with (
        serving(engine) as url,
        sgl.RuntimeEndpoint(url) as ours,
        sgl.OpenAI("m", base_url=f"{url}/v1") as api,
    ):
        state = inspect.run(True, backend=ours, temperature=0)
        through_api, direct = (ask.run(sgl.image(noise(0)), backend=backend) for backend in (api, engine))
    assert (state["x"], state.text()) == (expected["x"], expected.text())
    assert through_api["answer"] == direct["answer"]


def test_the_server_takes_data_and_opens_no_path_or_url(engine, tmp_path):
    path, fetched = tmp_path / "a.png", []
    path.write_bytes(saved(noise(0)))
    video = base64.b64encode(write_video(tmp_path / "a.mp4", range(20)).read_bytes()).decode()
    with (
        serving(engine) as url,
        scripted_server(lambda *call: fetched.append(call) or (200, "")) as elsewhere,
    ):

        def chat(kind, source):
            content = [{"type": f"{kind}_url", f"{kind}_url": {"url": source}}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
            return httpx2.post(f"{url}/v1/chat/completions", json=body)

        assert chat("video", f"data:video/mp4;base64,{video}").json()["usage"]["prompt_tokens"] > 8 * 4
        playlist = (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{elsewhere}/a.ts\n#EXT-X-ENDLIST\n".encode()
        )
        assert (
            chat("video", f"data:video/mp4;base64,{base64.b64encode(playlist).decode()}").status_code == 400
        )
        for source in (str(path), path.as_uri(), f"{elsewhere}/a.png"):
            for response in (
                chat("image", source),
                chat("video", source),
                httpx2.post(f"{url}/generate", json={"text": "<image>", "image_data": source}),
                httpx2.post(
                    f"{url}/score", json={"text": "<image>", "image_data": [source], "choices": ["a"]}
                ),
            ):
                assert response.status_code == 400
                assert "no path or URL is opened" in response.json()["error"]["message"]
    assert not fetched


def test_text_that_spells_a_mark_stays_text(engine, monkeypatch):
    prompts = scripting(SimpleNamespace(prompts=[]), monkeypatch).prompts
    html = "Is it <image> or <video>?"
    picture = {"type": "image_url", "image_url": {"url": data_url(saved(noise(0)))}}
    tools = [{"type": "function", "function": {"name": "edit", "description": html}}]
    call = {"function": {"name": "edit", "arguments": {"old": html}}}
    with serving(engine) as url, sgl.OpenAI("m", base_url=f"{url}/v1") as api:
        for parts in ([picture], []):
            question = {"role": "user", "content": [{"type": "text", "text": html}, *parts]}
            messages = [question, {"role": "assistant", "tool_calls": [call]}]
            body = {"messages": messages, "tools": tools, "max_tokens": 1}
            httpx2.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
            assert (min(prompts[-1]) < 0) == bool(parts)
            text = engine.tokenizer.decode([key for key in prompts[-1] if key >= 0], specials=True)
            assert text.replace(" ", "").count(html.replace(" ", "")) == 3
        for backend in (engine, api):
            ask.run(sgl.image(noise(0)), "Is it a <video>?", backend=backend)
            assert min(prompts[-1]) < 0


def test_images_stay_with_results_that_come_out_of_order(engine, monkeypatch):
    prompts = scripting(SimpleNamespace(prompts=[]), monkeypatch).prompts
    calls = [{"id": str(n), "function": {"name": "look"}} for n in (0, 1)]
    shots = [{"type": "image_url", "image_url": {"url": data_url(saved(noise(n)))}} for n in (0, 1)]
    results = [{"role": "tool", "tool_call_id": str(n), "content": [shots[n]]} for n in (0, 1)]
    with serving(engine) as url:
        for ordered in (results, results[::-1]):
            body = {"messages": [{"role": "assistant", "tool_calls": calls}, *ordered], "max_tokens": 1}
            httpx2.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
    assert prompts[0] == prompts[1]


def test_mistakes_are_named(engine, tiny_engine):
    with pytest.raises(sgl.Unsupported, match="text only"):
        tiny_engine.generate("<image>", image_data=noise(0))
    for prompt, options, cause in [
        ("no mark", {}, "0 <image> marks for 1"),
        ("a <image> b", {"return_logprob": True, "logprob_start_len": 0}, "no log-probabilities"),
        (None, {"input_ids": [5]}, "not input_ids"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.generate(prompt, image_data=noise(0), **options)
    with pytest.raises(ValueError, match="at most 64 images"):
        engine.generate("<image>" * 65, image_data=[noise(0)] * 65)
