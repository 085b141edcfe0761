"""The vision half of a model, from Transformers: a processor, a tower and a projector."""

import copy
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint, format_refusal
from sglang_repro.inputs.model_config import transformers_config
from sglang_repro.runtime.kernels.cpu import CpuKernels
from sglang_repro.runtime.models.vision_layers import replace_layers
from sglang_repro.runtime.models.weights import quiet_transformers


class Processed(NamedTuple):
    tokens: list[int]
    """What stands for it in a prompt. An embedding replaces each image token."""
    encode: Callable[[], Tensor]
    pixel_bytes: int
    operations: int
    """Of the encoder's products and attention."""


class Tower(ABC):
    processor_name: str

    def __init__(self, checkpoint: Checkpoint, split_images: bool) -> None:
        self.config = config = transformers_config(checkpoint)
        self.image_token: int = config.image_token_id
        self._split_images = split_images
        self._model = _without_language_model(checkpoint, config)
        self._one_at_a_time = threading.Lock()  # The kernels have one workspace.
        # The PIL processors, since torchvision is not a dependency.
        processor = getattr(transformers, f"{self.processor_name}ImageProcessorPil")
        if checkpoint.borrows_tokenizer:
            self._processor = processor(**self._plain_settings())
        else:
            self._processor = processor.from_pretrained(checkpoint.folder)

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        self._model.to(device, dtype)

    def run_on(self, ops: CpuKernels) -> None:
        replace_layers(self._model, ops)

    @abstractmethod
    def image(self, image: Image.Image) -> Processed: ...

    def video(self, frames: list[Image.Image]) -> Processed | None:
        """None if the model takes a video as a row of images."""
        return None

    def _plain_settings(self) -> dict[str, Any]:
        side = self.config.vision_config.image_size
        return {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}

    def _processed(self, tokens: list[int], features: Callable[..., Any], **inputs: Tensor) -> Processed:
        def encode() -> Tensor:
            weight = next(self._model.parameters())
            moved = {n: x.to(weight if x.is_floating_point() else weight.device) for n, x in inputs.items()}
            with self._one_at_a_time, torch.inference_mode():
                return torch.cat(list(features(**moved).pooler_output))

        pixel_bytes = sum(tensor.nbytes for tensor in inputs.values())
        (pixels,) = (tensor for name, tensor in inputs.items() if name.startswith("pixel_values"))
        return Processed(tokens, encode, pixel_bytes, self._operations(pixels))

    def _operations(self, pixels: Tensor) -> int:
        vision = self.config.vision_config
        tiles, patches = pixels.shape[:-3].numel(), (vision.image_size // vision.patch_size) ** 2
        each_patch = vision.hidden_size * (
            4 * vision.hidden_size + 2 * vision.intermediate_size + 2 * patches
        )
        return int(2 * tiles * vision.num_hidden_layers * patches * each_patch)


class Llava(Tower):
    processor_name = "CLIP"

    def __init__(self, checkpoint: Checkpoint, split_images: bool) -> None:
        settings = checkpoint.optional_json("processor_config.json").get("image_processor")
        kind = (settings or checkpoint.optional_json("preprocessor_config.json")).get("image_processor_type")
        if str(kind).startswith("Llava") and type(self) is Llava:
            self.processor_name = "Llava"  # It can pad to a square first.
        super().__init__(checkpoint, split_images)
        vision, strategy = self.config.vision_config, self.config.vision_feature_select_strategy
        if (vision.model_type, strategy) != ("clip_vision_model", "default"):
            raise ValueError(f"a {vision.model_type} tower with the {strategy} features is not implemented")
        self._side = vision.image_size // vision.patch_size

    def image(self, image: Image.Image) -> Processed:
        pixels = self._processor(image, return_tensors="pt")["pixel_values"]
        tokens = [self.image_token] * self._side**2
        return self._processed(tokens, self._model.get_image_features, pixel_values=pixels)


class LlavaNext(Llava):
    processor_name = "LlavaNext"

    def image(self, image: Image.Image) -> Processed:
        inputs = self._processor(image, return_tensors="pt")
        # How many features are left after unpadding shows on a stand-in that is one number wide.
        tiles = torch.zeros(inputs["pixel_values"].shape[1], self._side**2, 1)
        sizes, newline = inputs["image_sizes"], torch.zeros(1)
        _, (count,) = self._model.pack_image_features([tiles], sizes, "default", newline)
        return self._processed([self.image_token] * int(count), self._model.get_image_features, **inputs)

    def _plain_settings(self) -> dict[str, Any]:
        return super()._plain_settings() | {"image_grid_pinpoints": self.config.image_grid_pinpoints}


class LlavaNextVideo(LlavaNext):
    def video(self, frames: list[Image.Image]) -> Processed:
        """A frame is one tile, pooled."""
        names = ("size", "crop_size", "resample", "image_mean", "image_std")
        shared = {name: getattr(self._processor, name) for name in names}
        pixels = transformers.CLIPImageProcessorPil(**shared)(frames, return_tensors="pt")["pixel_values"]
        count = len(frames) * (self._side // self.config.spatial_pool_stride) ** 2
        features = self._model.get_video_features
        return self._processed([self.image_token] * count, features, pixel_values_videos=pixels[None])


class SmolVlm(Tower):
    processor_name = "Idefics3"

    def __init__(self, checkpoint: Checkpoint, split_images: bool) -> None:
        super().__init__(checkpoint, split_images)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
        self._layout = transformers.Idefics3Processor(self._processor, tokenizer, self._model.image_seq_len)

    def image(self, image: Image.Image) -> Processed:
        """Its processor puts marks between the tiles."""
        options = {"do_image_splitting": self._split_images and self._processor.do_image_splitting}
        inputs = self._layout(
            text="<image>", images=[image], add_special_tokens=False, return_tensors="pt", **options
        )
        pixels = {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}
        return self._processed(inputs["input_ids"][0].tolist(), self._model.get_image_features, **pixels)

    def _plain_settings(self) -> dict[str, Any]:
        return {"max_image_size": {"longest_edge": self.config.vision_config.image_size}}


TOWERS: dict[str, type[Tower]] = {
    "idefics3": SmolVlm,
    "llava": Llava,
    "llava_next": LlavaNext,
    "llava_next_video": LlavaNextVideo,
}


def _without_language_model(checkpoint: Checkpoint, config: Any) -> Any:
    config = copy.deepcopy(config)
    config.text_config.num_hidden_layers = 0
    for own in (config, config.text_config):
        vars(own).pop("quantization_config", None)  # It is the language model's.
    if checkpoint.is_random:
        model = transformers.AutoModel.from_config(config, dtype=torch.float32)
    else:
        with quiet_transformers():  # It would list the language model's tensors as unexpected.
            model, report = transformers.AutoModel.from_pretrained(
                checkpoint.folder,
                config=config,
                dtype=torch.float32,
                use_kernels=False,
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:
            raise ValueError(f"the checkpoint lacks the tensor {min(missing)}")
        for name in report["unexpected_keys"]:
            if "weight_scale" in name and not re.search("language_model|text_model|lm_head", name):
                raise format_refusal(checkpoint.name, f"fp8 in its vision tower, by its tensor {name}")
    delattr(model, "text_model" if hasattr(model, "text_model") else "language_model")
    return model.eval()
