"""The text of a file in pieces, and what stands for a record in it that cannot be read."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PIECE = 2**18
_UNDECODED = re.compile("[\udc80-\udcff]")


class BrokenRecord(NamedTuple):
    cause: str
    is_cut: bool = False
    """It is the file's last line, which may not have been written in full yet."""


NOT_UTF_8 = BrokenRecord("this is not UTF-8; save the file as UTF-8")


def read_pieces(path: Path) -> Iterator[str]:
    """UTF-8, unless a byte order mark says UTF-16. A bad byte is kept, so that it spoils only its record."""
    try:
        with path.open("rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8-sig", errors="surrogateescape")
            while piece := text.read(PIECE):
                yield piece
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None
