"""Downloads data from the Hugging Face Hub and from GitHub. Later runs take it from the cache."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sglang_repro.harness.data.files import Row, require_rows

CONNECT_TIMEOUT_S = 10
ANSWER_TIMEOUT_S = 60  # For an answer to begin. It does not limit a download.
GITHUB, GITHUB_MIRROR = "https://raw.githubusercontent.com", "SGLANG_REPRO_GITHUB_ENDPOINT"


class HubUnavailable(ValueError):
    """The Hub cannot be reached, or does not offer the data set."""


def hub_rows(repository: str, folder: str, split: str) -> list[Row]:
    """One split, in however many shards. Its files are named, or `datasets` would download all splits."""
    import pyarrow.parquet  # Slow to import.

    files = f"{repository}/{folder}/{split}-*.parquet"

    def download(path: Path) -> None:
        with _hub_client(repository, files) as datasets, TemporaryDirectory() as cache:
            named = {split: f"hf://datasets/{files}"}
            loaded = datasets.load_dataset("parquet", data_files=named, split=split, cache_dir=cache)
            pyarrow.parquet.write_table(loaded.data.table, path)

    # The cache of `datasets` cannot find named files again without the Hub.
    path = _cached(repository, folder, f"{split}.parquet", download)
    try:
        rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ValueError(f"cannot read {files} ({_cause(error)}); delete {path} to fetch it anew") from error
    return require_rows([Row(f"{files}, row {index}", row) for index, row in enumerate(rows)], files)


def hub_file(repository: str, name: str) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, name, repo_type="dataset"), str):
        return Path(cached)
    with _hub_client(repository, f"{repository}/{name}") as datasets:
        return Path(datasets.DownloadManager().download(f"hf://datasets/{repository}/{name}"))


@dataclass(frozen=True)
class GitHubFile:
    repository: str
    commit: str
    name: str
    sha256: str

    def fetch(self) -> Path:
        path = _cached(self.repository, self.commit, Path(self.name).name, self._download)
        if hashlib.sha256(path.read_bytes()).hexdigest() == self.sha256:
            return path
        path.unlink(missing_ok=True)
        return self.fetch()

    def _download(self, path: Path) -> None:
        """Through the Hub's client, so that HF_HUB_OFFLINE holds here too. It sends no token."""
        import httpx2
        from huggingface_hub import get_session

        host = os.environ.get(GITHUB_MIRROR, GITHUB).rstrip("/")
        url = f"{host}/{self.repository}/{self.commit}/{self.name}"
        try:
            content = get_session().get(url, timeout=_timeout()).raise_for_status().content
        except (httpx2.HTTPError, OSError) as error:
            raise HubUnavailable(f"{url} cannot be fetched ({_cause(error)})") from error
        if (found := hashlib.sha256(content).hexdigest()) != self.sha256:
            raise ValueError(
                f"{url} has the SHA-256 {found}, not {self.sha256}; set data.dir or data.sample=true"
            )
        path.write_bytes(content)


def _cached(repository: str, folder: str, name: str, download: Callable[[Path], None]) -> Path:
    from huggingface_hub import cached_assets_path

    path = cached_assets_path("sglang-repro", repository, folder) / name
    if not path.is_file():
        download(partial := path.with_suffix(f".{os.getpid()}"))  # Another run must not read half of it.
        partial.replace(path)
    return path


@contextmanager
def _hub_client(repository: str, files: str) -> Iterator[Any]:
    """Gives the module `datasets`. The Hub is unavailable only if the request for the repository fails."""
    import datasets  # Slow to import.
    from huggingface_hub import constants, errors

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report each load to a third host.
    # The client's own limit of 10 s would take a slow Hub for a missing one, and no argument sets it.
    limit, constants.HF_HUB_ETAG_TIMEOUT = constants.HF_HUB_ETAG_TIMEOUT, _timeout()
    try:
        yield datasets
    except Exception as error:  # Its errors have no base in common.
        if isinstance(error, errors.OfflineModeIsEnabled) or _failed_url(error).endswith(repository):
            raise HubUnavailable(f"The Hub cannot be reached for {repository} ({_cause(error)})") from error
        raise ValueError(
            f"{files} could not be loaded ({_cause(error)}); try again, or set data.dir or data.sample=true"
        ) from error
    finally:
        constants.HF_HUB_ETAG_TIMEOUT = limit


def _failed_url(error: BaseException | None) -> str:
    import httpx2

    if isinstance(error, httpx2.RequestError | httpx2.HTTPStatusError):
        return str(error.request.url)
    return _failed_url(error.__cause__) if error else ""


def _timeout() -> Any:
    import httpx2

    return httpx2.Timeout(ANSWER_TIMEOUT_S, connect=CONNECT_TIMEOUT_S)


def _cause(error: BaseException) -> str:
    error = error.__cause__ or error
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
