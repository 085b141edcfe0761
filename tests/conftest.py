import gc
import os
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants
from hypothesis import settings

# Both are read once, and Transformers may import Triton: so this cannot wait for the options to be parsed.
if "--gpu" not in sys.argv:
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import torch

import sglang_repro as sgl
from tests.support.checkpoints import SMOLLM2, load_transformers, write_checkpoint
from tests.support.shortcuts import library_shortcuts
from tests.support.vision import write_vision_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--data-dir", type=Path, default=SHARED_DATA, help="real data; tests skip without it")
    parser.addoption("--hellaswag-rows", type=int, default=2, help="rows to compare with Transformers")
    parser.addoption("--photographs", type=int, default=1, help="photographs to compare with Transformers")
    parser.addoption("--schema-outputs", type=int, default=8, help="real schemas to generate under")
    parser.addoption("--update-baseline", action="store_true", help="store the work counts that CI gates on")
    parser.addoption("--slow", action="store_true", help="also run the tests that take a minute or so")
    parser.addoption("--peers", action="store_true", help="also run the tests that install other projects")
    parser.addoption("--gpu", action="store_true", help="show the GPU, and run only the tests marked for it")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the GPU with --gpu; if it can, on the CPU without")
    if config.getoption("--gpu"):
        if not torch.cuda.is_available():
            raise pytest.UsageError(f"--gpu needs one, and torch {torch.__version__} finds none")
        config.option.markexpr = "gpu"


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all that torch and Transformers import.


def pytest_unconfigure():
    gc.unfreeze()  # nanobind would report what is frozen as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("peers") and not item.config.getoption("--peers"):
        pytest.skip("builds another project's environment: pass --peers")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("too slow for every run: pass --slow")


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    with library_shortcuts():
        yield


@pytest.fixture(scope="session")
def data_dir(request):
    folder = request.config.getoption("--data-dir")
    if not folder.is_dir():
        pytest.skip("needs real data: pass --data-dir")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_engine(tiny_model):
    with sgl.Engine(tiny_model) as engine:
        yield engine


@pytest.fixture(scope="session")
def shared_smollm2():
    with sgl.Engine(SMOLLM2, dtype="float32") as engine:
        yield engine


@pytest.fixture
def smollm2(shared_smollm2):
    """The real model, with a cold cache."""
    shared_smollm2.flush_cache()
    return shared_smollm2


@pytest.fixture(scope="session")
def smollm2_transformers():
    return load_transformers(SMOLLM2)


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    write_vision_checkpoint(folder, "llava_next_video")
    return folder


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """What HF_ENDPOINT and HF_HOME do, which the client reads only as it is imported."""

    def point(url):
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: HfApi(url))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return point


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture
def pauses(monkeypatch):
    """The client's waits between tries, noted and skipped. Other threads sleep as before."""
    noted, sleep, ours = [], time.sleep, threading.get_ident()
    monkeypatch.setattr(
        time, "sleep", lambda s: noted.append(s) if threading.get_ident() == ours else sleep(s)
    )
    return noted
