"""What the adapters share: the same weights, prompts and device as our engine, and a process to watch."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from sglang_repro.baselines.process import Child
from sglang_repro.baselines.workers.link import reads_prompt
from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.protocol import (
    ContextLengthExceeded,
    GenerateRequest,
    Message,
    ScoreRequest,
    System,
    SystemInfo,
    Unsupported,
    refuse_extras,
    require_choice,
)

STOPS_EARLY = {"min_new_tokens and stop": "this system would let a stop end the output before min_new_tokens"}


class Model:
    """The checkpoint that our engine would load, fetched here so that the baseline needs no network."""

    def __init__(
        self,
        path: str,
        device: str,
        kv_tokens: int | None,
        random_weights: bool,
        split_images: bool,
        dtype: str = "auto",
        quantization: str = "none",
        plain_dtype: str = "float32",
    ) -> None:
        """On a CPU, `auto` is the faster: bfloat16 where that has instructions, and else `plain_dtype`."""
        from sglang_repro.inputs import devices  # These load torch.
        from sglang_repro.inputs.model_config import ModelConfig
        from sglang_repro.inputs.tokenizer import Tokenizer

        if random_weights:
            raise ValueError("a baseline needs real weights; model.random_weights is for system=sglang")
        require_choice("system.dtype", dtype, devices.DTYPES)
        require_choice("system.quantization", quantization, devices.QUANTIZATIONS)
        chosen, checkpoint = devices.choose_device(device), Checkpoint(path)
        if chosen != devices.CPU:
            devices.release_gpu_memory()  # Our engine may have run here before.
        self.tokenizer = Tokenizer(checkpoint)
        self.config = ModelConfig.of(checkpoint).with_eos_of(self.tokenizer)
        self.eos_ids = sorted(self.config.eos_ids)
        """Where our engine ends a text. A peer left to itself reads only some of the files that name them."""
        self.description = checkpoint.describe() | {"context_length": self.config.context_length}
        self._weight_bytes = sum(file.stat().st_size for file in checkpoint.weight_files())
        if dtype == "auto" and chosen == devices.CPU:
            dtype = "bfloat16" if devices.cpu_has_bfloat16() else plain_dtype
        numbers = devices.choose_dtype(dtype, chosen, self.config.stored_dtype)
        self.device, self.dtype, self.quantization = chosen.type, devices.dtype_name(numbers), quantization
        self.folder = checkpoint.folder.resolve()
        self.kv_tokens = kv_tokens or (self.config.default_kv_tokens if self.device == "cpu" else None)
        """None is whatever the GPU has room for, as with our engine."""
        self.kv_bytes_per_token = self.config.kv_bytes_per_token(numbers)
        self.split_images = split_images
        self.has_vision = checkpoint.has_vision

    def kv_tokens_that_fit(self, share_of_memory: float) -> int:
        from sglang_repro.inputs.devices import available_bytes, choose_device

        room = share_of_memory * available_bytes(choose_device(self.device)) - self._weight_bytes
        if room < self.kv_bytes_per_token:
            raise ValueError(f"the weights leave no room for KV on device={self.device}")
        return int(room // self.kv_bytes_per_token)

    def worker_settings(self) -> dict[str, Any]:
        return {
            "model": str(self.folder),
            "device": self.device,
            "dtype": self.dtype,
            "eos_ids": self.eos_ids,
        }


class Baseline(System):
    choices: ClassVar[Mapping[str, str]] = {}
    """Why it is set up as it is. This goes into each result."""
    honours: Collection[str] = ()
    """The extras of a request that it has, with the same meaning as ours."""

    model: Model
    child: Child
    _info: SystemInfo

    def describe(self, version: str, dtype: str, **details: Any) -> None:
        warnings = ("The CUDA recipe of this baseline has never been run.",) * (self.model.device == "cuda")
        details = {
            "device": self.model.device,
            "quantization": self.model.quantization,
            "choices": dict(self.choices),
            **details,
        }
        self._info = SystemInfo(
            version, dtype, None, self.model.description, details, warnings, in_process=False
        )

    def info(self) -> SystemInfo:
        return self._info

    @property
    def chat_template(self) -> ChatTemplate:
        return self.model.tokenizer.chat_template

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        template = self.chat_template
        return template.render(messages, add_generation_prompt, arguments=chat_template_kwargs, tools=tools)

    def set_paused(self, paused: bool) -> None:
        self.child.set_paused(paused)

    def log(self) -> str:
        return self.child.log()

    def peak_memory_mb(self) -> float | None:
        return self.child.peak_memory_mb()

    def require_able(self, request: GenerateRequest) -> None:
        refuse_extras(request, type(self).__name__, self.honours)
        sampling = request.sampling
        asked = {
            "min_new_tokens and stop": bool(
                sampling.min_new_tokens and (sampling.stop or sampling.stop_regex)
            ),
            "ignore_eos and stop_token_ids": sampling.ignore_eos and bool(sampling.stop_token_ids),
            "images": bool(request.visuals),
            "regex": sampling.regex is not None,
            "json_schema": sampling.json_schema is not None,
            "top_k and top_p": sampling.temperature > 0 and (sampling.top_k, sampling.top_p) != (-1, 1),
        }
        for feature, is_asked in asked.items():
            if is_asked and feature in self.lacks:
                raise Unsupported(self.lacks[feature])
        if reads_prompt(request):
            if "logprobs" in self.lacks:
                raise Unsupported(self.lacks["logprobs"])
            return
        if request.logprobs or not isinstance(request.prompt, str) or not sampling.max_new_tokens:
            raise Unsupported(
                "a baseline takes a prompt of text, and gives some text without log-probabilities"
            )
        self.require_fitting(request.prompt)

    def require_able_to_score(self, request: ScoreRequest) -> None:
        refuse_extras(request, type(self).__name__, self.honours)
        if request.visuals:
            raise Unsupported("a baseline cannot select after an image")
        self.require_fitting(request.context)

    def require_fitting(self, prompt: str) -> None:
        """Some would cut a long prompt, or crash. Every token has a byte, so short ones need no count."""
        limit = self.model.config.context_length
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt.encode()) >= limit and len(self.model.tokenizer.encode(prompt)) >= limit:
            raise ContextLengthExceeded(f"the prompt is too long for the model's context of {limit}")


def own_program(path: str | None, setting: str) -> Path | None:
    if path is None:
        return None
    found = Path(path).expanduser().absolute()  # Not resolved: a link is what makes a Python a virtual one.
    found = found / "bin" / "python" if found.is_dir() and setting == "python" else found
    if not found.is_file():
        raise ValueError(f"system.{setting}={path} is not a program")
    return found
