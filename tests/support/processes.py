from contextlib import suppress
from pathlib import Path


def descendants(pid):
    """The living ones, each with its command line."""
    found = {}
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                if command := Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ").strip():
                    found |= {child: command} | descendants(child)
    return found


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
