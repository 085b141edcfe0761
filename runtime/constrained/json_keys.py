"""What no grammar can say of JSON: that an object's keys differ. Each key also gets just one spelling."""

import json
from typing import NamedTuple

_ESCAPES = {json.dumps(chr(code))[1:-1].encode() for code in [*range(32), *b'"\\']}
_ESCAPE_STARTS = {escape[:length] for escape in _ESCAPES for length in range(1, len(escape) + 1)}


class JsonKeys(NamedTuple):
    """A place in a JSON text."""

    used: tuple[frozenset[bytes] | None, ...] = (None,)
    """The keys of each open object, and None for an array or the top."""
    key: bytes | None = None
    """The key so far, if one is due or being written."""
    in_string: bool = False
    escape: bytes = b""

    def after(self, data: bytes) -> "JsonKeys | None":
        """None if a key would repeat, or have an escape that `json.dumps` does not write."""
        used, key, in_string, escape = self
        for byte in (data[at : at + 1] for at in range(len(data))):
            if not in_string:
                in_string = byte == b'"'
                if byte in b"{[":
                    used = (*used, frozenset() if byte == b"{" else None)
                elif byte in b"}]":
                    used = used[:-1]
                if byte in b"{[,]}":
                    key = b"" if byte in b"{," and used[-1] is not None else None
            elif byte == b'"' and not escape:
                if key is not None and (earlier := used[-1]) is not None:
                    if key in earlier:
                        return None
                    used = (*used[:-1], earlier | {key})
                key, in_string = None, False
            else:
                escape = escape + byte if escape or byte == b"\\" else b""
                if key is not None:
                    if escape and escape not in _ESCAPE_STARTS:
                        return None
                    key += byte
                if escape in _ESCAPES or (key is None and len(escape) > 1):
                    escape = b""
        return JsonKeys(used, key, in_string, escape)
