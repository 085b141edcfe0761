import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from sglang_repro import GenerateRequest, SamplingParams
from sglang_repro.protocol import Visual
from sglang_repro.runtime.core.assembly import open_core
from sglang_repro.runtime.kernels.cpu import CpuKernels, runnable_builds
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.vision_towers import LlavaNextVideo
from sglang_repro.runtime.worker.threads import use_threads
from tests.support.vision import noise, saved


@pytest.fixture
def tower(tiny_vision_model):
    return LlavaNextVideo(OpenedModel(str(tiny_vision_model)).checkpoint, split_images=True)


def counted_by_torch(processed):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        processed.encode()
    return {module: sum(counts.values()) for module, counts in counter.get_flop_counts().items()}


def test_an_encoders_operations_are_what_torch_counts_but_for_the_class_token(tower):
    for processed in (tower.image(noise(0)), tower.video([noise(seed) for seed in range(7)])):
        (counted,) = (n for module, n in counted_by_torch(processed).items() if module.endswith(".encoder"))
        assert 0.9 * counted < processed.operations < counted


def test_the_roofline_counts_an_image_once(tiny_vision_model, tower):
    inputs, core = open_core(str(tiny_vision_model), step_tokens=16)
    core.recorder.start(lambda chunks: (0, 0))
    for prompt in ("<image>", "Again: <image>"):
        request = GenerateRequest(prompt, SamplingParams(2), visuals=(Visual((saved(noise(0)),)),))
        core.add_request(inputs.generate(request))
    while not core.is_idle:
        core.step()
    assert sum(span.operations for span in core.recorder.stop()) == tower.image(noise(0)).operations


@pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_product_is_left_to_torch_and_threads_change_no_bit(tower, dtype):
    tower.run_on(CpuKernels(runnable_builds()[0], dtype))
    processed, threads = tower.image(noise(0)), torch.get_num_threads()
    assert not any(counted_by_torch(processed).values())
    expected = processed.encode()
    try:
        for count in (1, 3, 5):
            use_threads(count)
            assert torch.equal(processed.encode(), expected)
    finally:
        use_threads(threads)
