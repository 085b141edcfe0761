"""SGLang's own tests of its language, read from its package and run with only their imports changed."""

import inspect
import re
from functools import partial
from json import JSONDecodeError

import pytest
from PIL import Image

import sglang_repro as sgl
from sglang_repro.lang import program
from tests.support.checkpoints import SMOLLM2
from tests.support.peers import peer_python
from tests.support.vision import SMOLVLM

pytestmark = pytest.mark.peers

IMPORTS = {
    "import sglang as": "import sglang_repro as",
    "from sglang.lang.ir": "from sglang_repro.lang.ir",
    "from sglang.srt.utils import is_hip": "is_hip = bool",
    "from sglang.srt.hf_transformers import get_tokenizer": (
        "from transformers import AutoTokenizer; get_tokenizer = AutoTokenizer.from_pretrained"
    ),
}
NAMES = [
    *("few_shot_qa", "mt_bench", "select", "decode_int", "decode_json_regex", "decode_json", "expert_answer"),
    *("tool_use", "react", "parallel_decoding", "parallel_encoding", "image_qa", "stream", "stream_logprobs"),
    *("regex", "dtype_gen", "completion_speculative", "chat_completion_speculative", "gen_min_new_tokens"),
]
# How the default model fails those that need a better one, or a photograph that is not in the package.
BEYOND_THE_MODEL = {
    "tool_use": AssertionError,
    "image_qa": AssertionError,
    "decode_json": JSONDecodeError,  # A string runs past the limit of tokens.
    "completion_speculative": AssertionError,  # It departs from the format, so nothing is saved.
    "chat_completion_speculative": sgl.BackendError,
}


@pytest.fixture(scope="module")
def programs():
    environment = peer_python("sglang-sources", "--no-deps sglang==1.0.1").parents[1]
    [file] = environment.glob("lib/*/site-packages/sglang/test/test_programs.py")
    source, names = file.read_text("utf-8"), {}
    for theirs, ours in IMPORTS.items():
        source = source.replace(theirs, ours)
    assert re.findall(r"^def test_(\w+)", source, re.MULTILINE) == NAMES
    exec(compile(source, file, "exec"), names)
    return names


@pytest.fixture(scope="module")
def runtime():
    with sgl.Runtime(model_path=SMOLLM2, incremental_streaming_output=True) as runtime:
        yield runtime


@pytest.fixture
def backend(name, runtime, tmp_path, monkeypatch):
    if name == "image_qa":
        monkeypatch.chdir(tmp_path)
        Image.new("RGB", (64, 48), "yellow").save("example_image.png")
        with sgl.Runtime(model_path=SMOLVLM, split_images=False) as vision:
            yield vision
    elif "speculative" in name:
        with sgl.OpenAI(SMOLLM2, base_url=f"{runtime.url}/v1") as api:
            yield api
    else:
        yield runtime


def seeded(environment, backend, settings=(), *args, **kwargs):
    """Most of them sample, and check the result."""
    return environment(backend, {"seed": 0, **dict(settings)}, *args, **kwargs)


def case(name):
    error = BEYOND_THE_MODEL.get(name)
    return pytest.param(name, marks=pytest.mark.xfail(bool(error), raises=error, reason="beyond this model"))


@pytest.mark.parametrize("name", list(map(case, NAMES)))
def test_it_runs(name, programs, backend, monkeypatch):
    monkeypatch.setattr(sgl.global_config, "default_backend", backend)
    monkeypatch.setattr(program, "Environment", partial(seeded, program.Environment))
    test = programs[f"test_{name}"]
    test(**dict.fromkeys(inspect.signature(test).parameters, False))  # As SGLang's own suite may: no quiz.
