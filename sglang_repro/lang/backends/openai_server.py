"""`system=openai`: someone's server, whose model a result must name."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from sglang_repro.inputs.checkpoint import DEFAULT_MODEL
from sglang_repro.lang.backends.openai import OpenAI
from sglang_repro.lang.backends.openai_dialect import model_cards, owner_of
from sglang_repro.protocol import BackendError, SystemInfo

LIST_TIMEOUT_S = 5
UNNAMED = "not named by the server"


class MeasuredServer(OpenAI):
    """Most servers answer to any name, so the name that was asked for says little of what ran."""

    def __init__(self, model_name: str, **settings: Any) -> None:
        super().__init__(model_name, **settings)
        self._is_chosen, self._listed = model_name != DEFAULT_MODEL, list[str]()
        with suppress(BackendError):
            listing = self._submit(self._http.once("GET", self._http.url("/models"), LIST_TIMEOUT_S))
            cards = model_cards(listing.result())
            self._listed, self._dialect.owner = [str(card["id"]) for card in cards], owner_of(cards)
        if not self._is_chosen and len(self._listed) == 1:
            self._model = self._listed[0]

    def info(self) -> SystemInfo:
        if self._model in self._listed:
            name = self._model
        elif self._answered_as not in (None, self._model):
            name = str(self._answered_as)
        elif len(self._listed) == 1:
            name = self._listed[0]
        else:
            name = self._model if self._is_chosen else UNNAMED
        return replace(super().info(), model={"path": name})
