"""Tiny random vision checkpoints, and Transformers as their judge."""

import io
import random

import av
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import NEAR_TIE, sentencepiece_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE, PATCH = 24, 6
PINPOINTS = [[24, 48], [48, 24], [48, 48], [24, 72]]
# Like LLaVA's own, it takes only lists of parts, and puts the pictures first.
TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for kind in ['image', 'video'] %}{% for _ in m.content | selectattr('type', 'eq', kind) %}"
    "<{{ kind }}>\n{% endfor %}{% endfor %}"
    "{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def noise(seed, size=(40, 30)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_video(path, greys, codec="mpeg4"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, width=64, height=48, pix_fmt="yuv420p")
        for grey in greys:
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (64, 48), (grey,) * 3))))
        container.mux(stream.encode())
    return path


def tile_processor():
    return transformers.CLIPImageProcessorPil(
        size={"shortest_edge": SIDE}, crop_size={"height": SIDE, "width": SIDE}
    )


def write_vision_checkpoint(folder, family):
    """Returns Transformers' model, and its processor for images."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(), unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(["<image>", "<video>"], special_tokens=True)
    sizes = {"intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 4}
    settings = {
        "text_config": {"model_type": "llama", "vocab_size": len(tokenizer), "hidden_size": 48, **sizes},
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 32,
            "image_size": SIDE,
            "patch_size": PATCH,
            **sizes,
        },
        "image_token_index": len(tokenizer) - 2,
    }
    shared = {
        "patch_size": PATCH,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    if family == "llava":
        processor = transformers.LlavaProcessor(tile_processor(), tokenizer, chat_template=TEMPLATE, **shared)
    else:
        settings["image_grid_pinpoints"] = PINPOINTS
        images = transformers.LlavaNextImageProcessorPil(
            size={"shortest_edge": SIDE},
            crop_size={"height": SIDE, "width": SIDE},
            image_grid_pinpoints=PINPOINTS,
        )
        processor = transformers.LlavaNextProcessor(images, tokenizer, chat_template=TEMPLATE, **shared)
    if family == "llava_next_video":
        settings["video_token_index"] = len(tokenizer) - 1
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name and "weight" in name else 0.0, 0.2)
    model.lm_head.weight.data[-2:] = 0  # Transformers would take a written <image> for a picture.
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@torch.inference_mode()
def assert_greedy(model, inputs, meta_info):
    """Each token is Transformers' choice after the tokens before it, or in a near-tie with that."""
    ours, output, _ = zip(*meta_info["output_token_logprobs"], strict=True)
    assert meta_info["prompt_tokens"] == inputs["input_ids"].shape[1]
    ids = torch.cat([inputs["input_ids"], torch.tensor([output[:-1]], dtype=torch.long)], dim=1)
    pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
    expected = model(ids, **pixels, logits_to_keep=len(output)).logits[0].log_softmax(-1)
    chosen = expected[range(len(output)), output]
    assert (expected.amax(-1) - chosen).max() < NEAR_TIE
    torch.testing.assert_close(torch.tensor(ours), chosen, atol=NEAR_TIE, rtol=0)
