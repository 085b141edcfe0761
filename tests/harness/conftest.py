import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def own_cache(request, monkeypatch, tmp_path_factory):
    """A run stores its CPU's ceilings in the user's cache. Models, and peers' environments, stay there."""
    folder = tmp_path_factory.mktemp("cache")
    if not request.node.get_closest_marker("peers"):
        monkeypatch.setenv("HF_HOME", constants.HF_HOME)
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder
