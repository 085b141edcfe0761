"""Data that its authors keep on GitHub. A file is fetched at one commit, checked, and kept in a cache."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from sglang_repro.harness.data.sources import CONNECT_TIMEOUT_S, HUB_TIMEOUT_S, HubUnavailable, first_line

MIRROR = "SGLANG_REPRO_GITHUB_ENDPOINT"
GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class PublishedFile:
    repository: str
    commit: str
    name: str
    sha256: str

    def fetch(self) -> Path:
        from huggingface_hub import cached_assets_path

        path = cached_assets_path("sglang-repro", self.repository, self.commit) / Path(self.name).name
        if not (path.is_file() and _digest(path.read_bytes()) == self.sha256):
            partial = path.with_suffix(f".{os.getpid()}")  # Another run may be reading it.
            partial.write_bytes(self._download())
            partial.replace(path)
        return path

    def _download(self) -> bytes:
        """Through the Hub's client, so that HF_HUB_OFFLINE holds here too. It sends no token."""
        import httpx2
        from huggingface_hub import get_session

        url = f"{os.environ.get(MIRROR, GITHUB).rstrip('/')}/{self.repository}/{self.commit}/{self.name}"
        try:
            reply = get_session().get(url, timeout=httpx2.Timeout(HUB_TIMEOUT_S, connect=CONNECT_TIMEOUT_S))
            content = reply.raise_for_status().content
        except (httpx2.HTTPError, OSError) as error:
            raise HubUnavailable(f"{url} cannot be fetched ({first_line(error)})") from error
        if (found := _digest(content)) != self.sha256:
            raise ValueError(
                f"{url} has the SHA-256 {found}, not {self.sha256}; set data.dir or data.sample=true"
            )
        return content


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


REACT_EXAMPLES = PublishedFile(
    "ysymyth/ReAct",
    "6bdb3a1fd38b8188fc7ba4102969fe483df8fdc9",
    "prompts/prompts_naive.json",
    "f35e8c17bbd620b90857712484c51005f5440641a37cff0b042b82ac7f3d71b5",
)
REACT_TRACES = PublishedFile(
    "sgl-project/sglang",
    "5d2c83e6bb27e91c893e5fc11f6c268790a2a538",
    "benchmark/react/hotpotqa_100.jsonl",
    "41d0a75d73dd207a3fa3adb1440441d5a41442ed94eb19b2e38c3a00cc4519e9",
)
ARTICLES = PublishedFile(
    "sgl-project/sglang",
    "20c02154ebef667e565158c5530f5458bdc2017f",
    "benchmark/llm_judge/articles.jsonl",
    "93009b217ed48461bd43b7e3b701e33240717d2fb66a3d53a102ee0cc2f860fd",
)
TOPICS = PublishedFile(
    "sgl-project/sglang",
    "20c02154ebef667e565158c5530f5458bdc2017f",
    "benchmark/tip_suggestion/topic.jsonl",
    "f7ea310d8f01322630d5e8329934d790568aae14137f29062f8dac5e302321f4",
)
