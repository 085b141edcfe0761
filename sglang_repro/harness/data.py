"""Where a workload's data comes from: a folder, the Hub, or failing that a sample of our own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, TypeVar

from sglang_repro.harness.files import Row, iter_json_rows, parse_csv, parse_json_lines, read_text

T = TypeVar("T")

HUB_TIMEOUT_S = 5
LEADING_BYTES = 64 * 2**20


class HubUnavailable(Exception):
    pass


class DataSource:
    def __init__(self, directory: str | None, is_sample: bool = False) -> None:
        if is_sample and directory is not None:
            raise ValueError("data.sample=true does not go with data.dir")
        self.directory = None if directory is None else Path(directory).expanduser()
        if self.directory is not None and not self.directory.is_dir():
            raise ValueError(f"data.dir={directory} is not a folder")
        self.origin: Literal["local", "hub", "sample"] = "hub" if self.directory is None else "local"
        self.warnings: list[str] = []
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
            return hub()
        except HubUnavailable as error:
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
        return _require_rows(parse_csv(read_text(path, self.warnings.append), path, columns), path)

    def json_rows(self, path: Path) -> list[Row]:
        return _require_rows(parse_json_lines(read_text(path, self.warnings.append), path), path)

    def leading_json_rows(self, path: Path) -> Iterator[Row]:
        """From the start of a file of any size, for as long as they are asked for."""
        text = read_text(path, self.warnings.append, first_bytes=LEADING_BYTES)
        return iter_json_rows(text, path, is_cut=path.stat().st_size > LEADING_BYTES)

    def hub_file(self, repository: str, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        unreachable = _why_unreachable(repository)
        try:
            return Path(
                hf_hub_download(repository, name, repo_type="dataset", local_files_only=bool(unreachable))
            )
        except OSError as error:
            reason = unreachable or _first_line(error)
            raise HubUnavailable(f"{repository} could not be fetched from the Hub ({reason})") from error

    def hub_rows(self, repository: str, subset: str | None, split: str) -> list[Row]:
        import datasets  # Slow to import, and not needed with `data.dir`.

        # Its own time-outs and retries can take minutes. Offline, it still reads what it has cached.
        unreachable = _why_unreachable(repository)
        was_offline = datasets.config.HF_HUB_OFFLINE
        datasets.config.HF_HUB_OFFLINE = was_offline or unreachable is not None
        try:
            table = datasets.load_dataset(repository, subset, split=split)
        except Exception as error:
            if unreachable is None and not isinstance(error, OSError):
                raise
            reason = unreachable or _first_line(error)
            raise HubUnavailable(f"{repository} could not be fetched from the Hub ({reason})") from error
        finally:
            datasets.config.HF_HUB_OFFLINE = was_offline
        return [Row(f"{repository}, {split} row {index}", row) for index, row in enumerate(table.to_list())]


def _require_rows(rows: list[Row], path: Path) -> list[Row]:
    if not rows:
        raise ValueError(f"{path} has no rows")
    return rows


def _why_unreachable(repository: str) -> str | None:
    from huggingface_hub import HfApi

    answer: Future[str | None] = Future()

    def probe() -> None:
        try:
            HfApi().dataset_info(repository, timeout=HUB_TIMEOUT_S)
            answer.set_result(None)
        except Exception as error:
            answer.set_result(_first_line(error))

    threading.Thread(target=probe, daemon=True).start()  # A name look-up obeys no time-out.
    try:
        return answer.result(HUB_TIMEOUT_S)
    except TimeoutError:
        return f"no answer in {HUB_TIMEOUT_S} s"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
