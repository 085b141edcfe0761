"""Tools that come and go between requests, or change their order."""

from collections.abc import Iterator
from dataclasses import replace

from sglang_repro.traffic.miss_causes.cause import EXCERPT_CHARACTERS, RequestCause
from sglang_repro.traffic.requests import Request, parsed_tool


class ToolChanges:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        """Each tool's JSON by its name, as it was first seen."""
        self._families: dict[str, set[str]] = {}
        """For each tool, all that are linked to it by being offered together."""
        self._varying: set[str] = set()
        self._follows: set[tuple[str, str]] = set()
        self._is_reordered = False
        self._last: tuple[str, ...] = ()

    def observe(self, request: Request) -> None:
        if not request.tools or request.tools == self._last:
            return
        self._last, names = request.tools, _names(request)
        offered = set(names)
        known = {id(one): one for name in names if (one := self._families.get(name))}.values()
        family = offered.union(*known)
        self._varying |= {name for one in known for name in one ^ offered}
        if len(known) != 1 or family not in known:
            self._families |= dict.fromkeys(family, family)
        for name, text in zip(names, request.tools, strict=True):
            self._texts.setdefault(name, text)
        if not self._is_reordered:
            pairs = {(a, b) for at, a in enumerate(names) for b in names[at + 1 : at + 8]}
            self._is_reordered = any((b, a) in self._follows for a, b in pairs)
            self._follows |= pairs

    def causes(self) -> Iterator[RequestCause]:
        places = {name: place for place, name in enumerate(self._texts)}

        def offering(request: Request, names: set[str]) -> Request:
            own = dict(zip(_names(request), request.tools, strict=True))
            tools = tuple(
                own.get(name) or self._texts[name] for name in sorted(names, key=places.__getitem__)
            )
            return request if tools == request.tools else replace(request, tools=tools)

        def all_offered(request: Request) -> Request:
            return offering(request, self._families[_names(request)[0]]) if request.tools else request

        if self._varying:
            yield RequestCause(
                "varying_tools",
                f"The set of tools varies ({len(self._varying)} of {len(places)} come and go)",
                "send all the tools every time, in one order",
                lambda: all_offered,
                ", ".join(sorted(self._varying))[: 4 * EXCERPT_CHARACTERS],
            )
        if self._is_reordered:
            yield RequestCause(
                "reordered_tools",
                "The order of the tools varies",
                "always write them in the same order",
                lambda: lambda request: offering(request, set(_names(request))),
            )


def _names(request: Request) -> list[str]:
    return [str(parsed_tool(text)["function"].get("name")) for text in request.tools]
