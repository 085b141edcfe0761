"""Where a workload's data comes from: a folder, the Hub, or failing that a sample of our own."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from sglang_repro.harness.data.downloads import HubUnavailable

T = TypeVar("T")


class DataSource:
    def __init__(self, directory: str | None, is_sample: bool = False) -> None:
        if is_sample and directory is not None:
            raise ValueError("data.sample=true does not go with data.dir")
        self.directory = None if directory is None else Path(directory).expanduser()
        if self.directory is not None and not self.directory.is_dir():
            raise ValueError(f"data.dir={directory} is not a folder")
        self.origin: Literal["local", "hub", "sample"] = "hub" if self.directory is None else "local"
        """A workload that brings its own data, or is synthetic by design, sets this itself."""
        self.stand_in: str | None = None
        """A loader says here what it took in place of data that the paper had."""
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

    def optional_file(self, *parts: str) -> Path | None:
        """A file of the user's that takes the place of a stand-in."""
        path = self.directory and self.directory.joinpath(*parts)
        return path if path and path.exists() else None
