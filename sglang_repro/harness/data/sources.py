"""Where a workload's data comes from: a folder, the Hub, or failing that a sample of our own."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from sglang_repro.harness.data.files import Row, iter_json_rows, parse_csv, parse_json_lines, read_text

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10
HUB_TIMEOUT_S = 60  # For the first answer to begin. It does not limit a download.
LEADING_BYTES = 64 * 2**20


class HubUnavailable(ValueError):
    """The Hub cannot be reached, or does not offer the data set."""


class DataSource:
    def __init__(self, directory: str | None, is_sample: bool = False) -> None:
        if is_sample and directory is not None:
            raise ValueError("data.sample=true does not go with data.dir")
        self.directory = None if directory is None else Path(directory).expanduser()
        if self.directory is not None and not self.directory.is_dir():
            raise ValueError(f"data.dir={directory} is not a folder")
        self.origin: Literal["local", "hub", "sample"] = "hub" if self.directory is None else "local"
        self.warnings: list[str] = []
        self._has_hub_data = False
        if is_sample:
            self.origin = "sample"

    def load(self, *, local: Callable[[Path], T], hub: Callable[[], T] | None, sample: Callable[[], T]) -> T:
        """Call the loader that applies. An unreachable Hub leads to the sample; a bad folder never does."""
        if self.directory is not None:
            return local(self.directory)
        if self.origin == "sample":  # Real data and the sample are never mixed.
            return sample()
        try:
            if hub is None:
                raise HubUnavailable("This workload's data is not on the Hub")
            loaded, self._has_hub_data = hub(), True
            return loaded
        except HubUnavailable as error:
            if self._has_hub_data:
                raise
            self.origin = "sample"
            self.warnings.append(
                f"{error}. Running on a synthetic sample instead: this is not the real data set, "
                "and no accuracy is reported. Set data.dir to use real data."
            )
            return sample()

    def note_generated(self) -> None:
        """The workload is synthetic by design."""
        self.origin = "sample"

    def note_own(self) -> None:
        """The workload brings its own data."""
        self.origin = "local"

    def optional_file(self, *parts: str) -> Path | None:
        """A file of the user's that takes the place of a stand-in."""
        path = self.directory and self.directory.joinpath(*parts)
        return path if path and path.exists() else None

    def csv_rows(self, path: Path, columns: Sequence[str]) -> list[Row]:
        return _require_rows(parse_csv(read_text(path), path, columns), path)

    def json_rows(self, path: Path) -> list[Row]:
        return _require_rows(parse_json_lines(read_text(path), path), path)

    def leading_json_rows(self, path: Path) -> Iterator[Row]:
        """From the start of a file of any size, for as long as they are asked for."""
        text = read_text(path, LEADING_BYTES)
        return iter_json_rows(text, path, is_cut=path.stat().st_size > LEADING_BYTES)

    def hub_file(self, repository: str, name: str) -> Path:
        """From the cache, or else asked for by name: many mirrors serve files and no listing."""
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(repository, name, repo_type="dataset"), str):
            return Path(cached)
        has_card = _has_card(repository)
        try:
            return Path(hf_hub_download(repository, name, repo_type="dataset"))
        except Exception as error:  # Its transports' errors have no base in common.
            cause = first_line(error.__cause__ or error)
            if not has_card and isinstance(error, errors.HfHubHTTPError | errors.LocalEntryNotFoundError):
                raise HubUnavailable(f"The Hub does not offer {repository} ({cause})") from error
            raise ValueError(
                f"{repository}/{name} could not be downloaded ({cause}); "
                "try again, or set data.dir or data.sample=true"
            ) from error

    def hub_rows(self, repository: str, subset: str | None, split: str) -> list[Row]:
        """A split that is one Parquet file. `datasets.load_dataset` would download the other splits too."""
        import pyarrow.parquet

        name = f"{subset or 'data'}/{split}-00000-of-00001.parquet"
        path, place = self.hub_file(repository, name).resolve(), f"{repository}/{name}"
        try:
            rows = pyarrow.parquet.ParquetFile(path).read().to_pylist()
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = first_line(error)
            raise ValueError(f"cannot read {place} ({cause}); delete {path} to fetch it anew") from error
        return _require_rows([Row(f"{place}, row {index}", row) for index, row in enumerate(rows)], place)


def _require_rows(rows: list[Row], source: Path | str) -> list[Row]:
    if not rows:
        raise ValueError(f"{source} has no rows")
    return rows


def _has_card(repository: str) -> bool:
    """Asks once. A download would retry a refused connection for 23 s, and may wait on silence for ever."""
    import httpx2
    from huggingface_hub import get_session, hf_hub_url, utils

    url = hf_hub_url(repository, "README.md", repo_type="dataset")
    headers = utils.build_hf_headers()  # type: ignore[attr-defined]
    timeout = httpx2.Timeout(HUB_TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
    try:
        return get_session().head(url, headers=headers, timeout=timeout).is_success
    except (httpx2.RequestError, OSError) as error:
        raise HubUnavailable(f"The Hub cannot be reached for {repository} ({first_line(error)})") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
