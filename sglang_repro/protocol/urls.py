"""URLs as they may be shown and stored."""

import re

_SCHEME = re.compile(r"([a-z][a-z\d+.-]*://)?", re.IGNORECASE)
_HOST_THEN_QUERY = re.compile(r"((?:[^/?#]*@)?(?:\[[^]]*]|[^/?#:@]*)(?::\d+)?(?:/[^?#]*)?)[?#]")


def without_credentials(url: str) -> str:
    """No user, password or query: a key can go by any name there, so all of it is left out.

    The URL may be malformed, as when its scheme was forgotten or its password was not escaped.
    """
    _, scheme, rest = _SCHEME.split(url, maxsplit=1)
    if before_query := _HOST_THEN_QUERY.match(rest):  # An `@` in a query ends no password.
        rest = before_query[1]
    return (scheme or "") + re.split("[?#]", rest.rpartition("@")[2])[0]
