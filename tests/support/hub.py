"""A stand-in for the Hub on loopback, and synthetic rows in the layouts of the Hub's data sets."""

import csv
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pyarrow
import pyarrow.parquet

from tests.support.data import write_data
from tests.support.vision import noise


@dataclass
class Hub:
    """Serves `folder/OWNER/NAME/FILE` by name. It lists data sets, but like many mirrors no models.

    As GitHub's raw host, it serves `folder/OWNER/NAME/COMMIT/FILE`.
    """

    folder: Path
    url: str = ""
    delay_s: float = 0
    refusal: int = 404
    error_code: str = ""
    cuts_downloads: bool = False
    asked: list[str] = field(default_factory=list)
    downloaded: list[str] = field(default_factory=list)


@contextmanager
def serving_hub(folder):
    hub = Hub(folder)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            hub.asked.append(self.path)
            time.sleep(hub.delay_s)
            if listed := re.match(
                r"/api/datasets/([^/]+/[^/?]+)(?:/(tree|paths-info)/main([^?]*))?", self.path
            ):
                return self.list(folder / listed[1], listed[2], unquote(listed[3] or "").strip("/"))
            name = self.path.removeprefix("/datasets").lstrip("/").replace("/resolve/main/", "/")
            if not re.search("/resolve/main/|/[0-9a-f]{40}/", self.path) or not (folder / name).is_file():
                return self.refuse(hub.refusal, hub.error_code)
            content = (folder / name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                hub.downloaded.append(name)
                self.wfile.write(b"" if hub.cuts_downloads else content)
            return None

        do_GET = do_POST = do_HEAD

        def list(self, repository, route, inside):
            if not repository.is_dir():
                return self.refuse(hub.refusal, hub.error_code)
            if not (repository / inside).is_dir():
                return self.refuse(404, "EntryNotFound")
            paths = sorted((repository / inside).glob("**/*" if "recursive=true" in self.path else "*"))
            if route == "paths-info":
                form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                paths = [repository / name for name in form["paths"] if (repository / name).exists()]
            entries = [
                {
                    "type": "file" if path.is_file() else "directory",
                    "path": str(path.relative_to(repository)),
                    "size": path.stat().st_size,
                    "oid": "0" * 40,
                }
                for path in paths
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(entries if route else {"id": repository.name}).encode())
            return None

        def refuse(self, status, code):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            server.shutdown()


def write_hub_data(folder):
    """`data.dir`, with every data set that is on the Hub too."""
    write_data(folder)
    turns = [{"from": "human", "value": "Tell me about the ré note."}, {"from": "gpt", "value": "x" * 80}]
    files = {
        "hotpotqa/hotpot_dev_distractor_sample.json": map(_hotpotqa_row, range(12)),
        "llava_bench/questions.jsonl": ({"image": f"{n // 2}.jpg", "text": f"Why {n}? "} for n in range(4)),
        "sharegpt/chats.json": ({"id": str(n), "conversations": turns[n % 2 :]} for n in range(6)),
    } | {
        f"gsm8k/{split}.jsonl": [
            {
                "question": f"Twice {n}, in {split}?",
                "answer": f"It is <<2*{n}={2 * n}>>{2 * n}.\n#### {2 * n}",
            }
            for n in range(6)
        ]
        for split in ("train", "test")
    }
    for name, rows in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = json.dumps(list(rows)) if name.endswith(".json") else "\n".join(map(json.dumps, rows))
        (folder / name).write_text(text)
    (folder / "llava_bench" / "images").mkdir()
    for n in range(2):
        noise(n).save(folder / "llava_bench" / "images" / f"{n}.jpg")
    return folder


def _hotpotqa_row(n):
    people = [f"Rower {n}{letter}" for letter in "abc"]
    return {
        "_id": str(n),
        "question": f"Did {people[0]} beat {people[1]}?",
        "answer": "yes",
        "supporting_facts": [[people[0], 0], [people[0], 1], [people[1], 0]],
        "context": [
            [name, [f"{name} (born 1 May 19{50 + n}) is a rower.", " They row." * length]]
            for name, length in zip(people, (60, 60, 30), strict=True)
        ],
    }


def publish(data, hub):
    """Write the rows of a `data.dir` as the Hub's repositories hold them."""

    def lines(name):
        return [json.loads(line) for line in (data / name).read_text("utf-8").splitlines()]

    def columns(pairs, *names):  # The Hub holds a list of records as a record of lists.
        return dict(zip(names, map(list, zip(*pairs, strict=True)), strict=True))

    def image(name):
        return {"bytes": (data / "llava_bench" / "images" / name).read_bytes(), "path": name}

    for split in ("dev", "test"):
        rows = []
        for path in sorted(data.glob(f"mmlu/{split}/*.csv"), reverse=True):  # No order may be relied on.
            with path.open(newline="", encoding="utf-8") as file:
                subject = path.stem.removesuffix(f"_{split}")
                rows += [
                    {"question": text, "subject": subject, "choices": options, "answer": "ABCD".index(answer)}
                    for text, *options, answer in csv.reader(file)
                ]
        write_split(hub, f"cais/mmlu/all/{split}", rows)
    for split in ("train", "test"):
        write_split(hub, f"openai/gsm8k/main/{split}", lines(f"gsm8k/{split}.jsonl"))
    stories = [row | {"label": str(row["label"])} for row in lines("hellaswag/hellaswag_val.jsonl")]
    write_split(hub, "Rowan/hellaswag/data/validation", stories)
    questions = json.loads((data / "hotpotqa" / "hotpot_dev_distractor_sample.json").read_text("utf-8"))
    for row in questions:
        row["id"] = row.pop("_id")
        row["supporting_facts"] = columns(row["supporting_facts"], "title", "sent_id")
        row["context"] = columns(row["context"], "title", "sentences")
    write_split(hub, "hotpotqa/hotpot_qa/distractor/validation", questions)
    asked = [
        {"question": r["text"], "image": image(r["image"])} for r in lines("llava_bench/questions.jsonl")
    ]
    write_split(hub, "lmms-lab/llava-bench-in-the-wild/data/train", asked)
    chats = hub / "anon8231489123/ShareGPT_Vicuna_unfiltered/ShareGPT_V3_unfiltered_cleaned_split.json"
    chats.parent.mkdir(parents=True)
    chats.write_bytes((data / "sharegpt" / "chats.json").read_bytes())

    for unused in ("cais/mmlu/all/auxiliary_train", "Rowan/hellaswag/data/train"):
        write_split(hub, unused, [{"unused": True}])
    return hub


def split_file(split):
    return f"{split}-00000-of-00001.parquet"


def write_split(hub, split, rows):
    (hub / split).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), hub / split_file(split))
