"""The base of whatever the harness puts between programs and a system."""

from typing import Any


class SystemWrapper:
    """Forwards all that it does not define. The interpreter looks at `wrapped`, to see whose code it is."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)
