"""A generation as the items of a response to /v1/responses, and the events that tell of them as they grow."""

import uuid
from collections.abc import Callable
from itertools import count
from typing import Any

from sglang_repro.protocol import Generation
from sglang_repro.runtime.serving.encoding import event
from sglang_repro.runtime.serving.errors import describe
from sglang_repro.runtime.serving.message_reader import MessageReader

# For each type of item: its id's prefix, what its events call its text, and what it starts with.
_ITEMS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "reasoning": ("rs", "reasoning_text", {"summary": [], "content": []}),
    "message": ("msg", "output_text", {"role": "assistant", "content": []}),
    "function_call": ("fc", "function_call_arguments", {"arguments": ""}),
}


class ResponseOutput:
    """Each method returns the events for what it did. Only the last item can be in progress."""

    def __init__(
        self, head: dict[str, Any], reader: MessageReader, tokenise: Callable[[str], list[int]]
    ) -> None:
        self._items: list[dict[str, Any]] = []
        self.response = head | {"status": "in_progress", "output": self._items}
        self.response |= dict.fromkeys(("error", "incomplete_details"))
        self._reader, self._tokenise, self._numbers = reader, tokenise, count()
        self._text = self._thought = ""

    def begin(self) -> bytes:
        return b"".join(self._event(name, response=self.response) for name in ("created", "in_progress"))

    def add(self, generation: Generation) -> bytes:
        news, events = self._reader.read(generation), b""
        self._thought += news.reasoning
        for kind, text in (("reasoning", news.reasoning), ("message", news.content)):
            if text and not (self._items and self._items[-1]["type"] == kind):
                events += self._open(kind)
            events += self._extend(text)
        for call in news.calls:
            if call.name is not None:
                events += self._open("function_call", name=call.name, call_id=call.id)
            events += self._extend(call.arguments)
        return events

    def end(self, generation: Generation) -> bytes:
        is_cut = generation.finish_reason == "length"
        status = "incomplete" if is_cut or self._reader.has_broken_call else "completed"
        events = (b"" if self._items else self._open("message")) + self._close(status)
        usage = generation.usage
        prompt, cached, output = (
            n or 0 for n in (usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
        )
        thought = min(len(self._tokenise(self._thought)), output)
        self.response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": prompt + output,
            },
        }
        return events + self._event(status, response=self.response)

    def fail(self, error: Exception) -> bytes:
        """The event has the fields itself, and again under `error`, which is where clients look to raise."""
        body = describe(error)[1]
        numbered = {"type": "error", "sequence_number": next(self._numbers)}
        return b"event: error\n" + event(body["error"] | numbered | body)

    def _open(self, kind: str, **fields: Any) -> bytes:
        events = self._close("completed") if self._items else b""
        prefix, _, empty = _ITEMS[kind]
        item = {
            "id": f"{prefix}_{uuid.uuid4().hex}",
            "type": kind,
            "status": "in_progress",
            **empty,
            **fields,
        }
        self._items.append(item)
        self._text = ""
        events += self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        return events + (self._of_item("content_part.added", part=self._part()) if "content" in item else b"")

    def _extend(self, text: str) -> bytes:
        self._text += text
        return self._of_text("delta", delta=text) if text else b""

    def _close(self, status: str) -> bytes:
        item = self._items[-1]
        if "content" in item:
            item["content"] = [self._part()]
            events = self._of_text("done", text=self._text)
            events += self._of_item("content_part.done", part=self._part())
        else:
            item["arguments"] = self._text
            events = self._of_text("done", name=item["name"], arguments=self._text)
        item["status"] = status
        return events + self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self) -> dict[str, Any]:
        kind = self._items[-1]["type"]
        extras: dict[str, Any] = {"annotations": [], "logprobs": []} if kind == "message" else {}
        return {"type": _ITEMS[kind][1], "text": self._text, **extras}

    def _of_text(self, change: str, **fields: Any) -> bytes:
        kind = self._items[-1]["type"]
        extras: dict[str, Any] = {"logprobs": []} if kind == "message" else {}
        return self._of_item(f"{_ITEMS[kind][1]}.{change}", **fields, **extras)

    def _of_item(self, name: str, /, **fields: Any) -> bytes:
        item = self._items[-1]
        place = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return self._event(name, **place, **({"content_index": 0} if "content" in item else {}), **fields)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        content = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\n".encode() + event(content)
