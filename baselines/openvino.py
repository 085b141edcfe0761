"""OpenVINO GenAI's continuous batching, with its prefix cache."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar

from sglang_repro.baselines import recipes
from sglang_repro.baselines.base import STOPS_EARLY, Model, own_program
from sglang_repro.baselines.piped import PipedBaseline
from sglang_repro.inputs.machine import usable_cores
from sglang_repro.protocol import Unsupported, Visual

PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


class OpenVino(PipedBaseline):
    lacks: ClassVar[Mapping[str, str]] = {
        "images": "this adapter exports no vision tower for OpenVINO",
        **STOPS_EARLY,
    }
    honours = ("repetition_penalty", "min_p", "min_new_tokens")  # Its other penalties raise a negative logit.
    choices: ClassVar[Mapping[str, str]] = {
        "order": "It looks a prompt up only as it is added, so a call is held back while another computes "
        "its prefix, or fills the same partly filled block, which the two would corrupt. It also gets our "
        "prefix hints.",
        "select": "Echoed log-probabilities, without the prefix cache, with which they are wrong.",
        "regex": "Its structured outputs, by XGrammar.",
        "flush": "The pipeline is made anew and warmed up, since nothing else clears its cache.",
    }

    def __init__(
        self,
        model: Mapping[str, Any],
        python: str | None,
        timeout: float,
        dtype: str = "auto",
        quantization: str = "none",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        own, weights = own_program(python, "python"), Model(**model, dtype=dtype, quantization=quantization)
        if weights.device != "cpu":
            raise Unsupported("OpenVINO does not run on NVIDIA's GPUs; set device=cpu")
        if weights.has_vision:
            raise Unsupported(self.lacks["images"])
        interpreter = own or recipes.openvino()
        kind = "fp16" if quantization == "none" else quantization
        exported = recipes.openvino_model(interpreter, weights.folder, kind)
        properties = {
            "INFERENCE_PRECISION_HINT": PRECISIONS[weights.dtype],
            "INFERENCE_NUM_THREADS": len(usable_cores()),
            **({"KV_CACHE_PRECISION": "f32"} if weights.dtype == "float32" else {}),
        }
        settings = {
            "model": str(weights.folder),
            "exported": str(exported),
            "eos_ids": weights.eos_ids,
            "kv_tokens": weights.kv_tokens,
            "options": properties | dict(options or {}),
        }
        self.start("openvino", interpreter, weights, timeout, settings, kv_tokens=weights.kv_tokens)

    def submit_hint(
        self, prefix: str, visuals: Sequence[Visual] = (), add_special_tokens: bool = True
    ) -> Future[None]:
        return self.send_hint(prefix, add_special_tokens)
