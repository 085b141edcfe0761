"""Settings of requests that keep equal prompts apart."""

from collections.abc import Iterator
from dataclasses import replace

from sglang_repro.traffic.layout.vendor_blocks import MESSAGE_SETTINGS, message_settings
from sglang_repro.traffic.miss_causes.cause import RequestCause
from sglang_repro.traffic.requests import Request

# Fewer salts than this, or salts that two conversations share on average, keep tenants apart on purpose.
LEAST_SALTS = 5


class SettingChanges:
    def __init__(self) -> None:
        self._salts, self._conversations, self._settings = set[str](), set[str | None](), set[str]()

    def observe(self, request: Request) -> None:
        self._settings.add(message_settings(request))
        if request.cache_salt:
            self._salts.add(request.cache_salt)
            self._conversations.add(request.conversation)

    def causes(self) -> Iterator[RequestCause]:
        if len(self._salts) >= LEAST_SALTS and 2 * len(self._salts) > len(self._conversations):
            yield RequestCause(
                "varying_salt",
                f"The cache_salt varies, and makes {len(self._salts):,} caches",
                "use one salt for all who may share prompts, such as one for each tenant",
                lambda: lambda one: replace(one, cache_salt=one.tenant) if one.cache_salt else one,
                "cache_salt",
            )
        if len(self._settings) > 1:
            yield RequestCause(
                "varying_settings",
                "A setting varies that spoils the cache of the messages",
                "keep it the same through a conversation",
                lambda: _without_settings,
                ", ".join(MESSAGE_SETTINGS),
            )


def _without_settings(request: Request) -> Request:
    return replace(request, settings=None) if message_settings(request) else request
