"""Puts images and videos into a prompt as cache keys, which are negative and come from the content's hash.

The tree then shares an image's KV like any text's, and a tower runs only for positions that are computed.
"""

import threading
from collections.abc import Callable, Hashable, Sequence

from cachetools import LRUCache, cached
from torch import Tensor

from sglang_repro.inputs.images import decode
from sglang_repro.protocol import Visual, marks_of
from sglang_repro.runtime.models.vision_towers import Processed, Tower

KEPT_BYTES = 2**29


class PromptImage:
    """An image or a video, ready for the tower."""

    def __init__(
        self,
        visual: Visual,
        processed: Processed,
        image_token: int,
        width: int,
        on_encode: Callable[[], None],
    ) -> None:
        self._first_key = -1 - int(visual.digest, 16) % 2**62
        self._count = processed.tokens.count(image_token)
        keys = iter(range(self._first_key, self._first_key - self._count, -1))
        self.keys = [next(keys) if token == image_token else token for token in processed.tokens]
        self.size = max(processed.pixel_bytes, 4 * width * self._count)
        self.operations = processed.operations
        self._embeddings: Tensor | Callable[[], Tensor] = processed.encode
        self._on_encode = on_encode

    def __getstate__(self) -> dict[str, object]:
        """Another process has no tower, and gets the embeddings."""
        return {"_first_key": self._first_key, "_count": self._count, "_embeddings": self.embeddings().cpu()}

    def rows_in(self, keys: Sequence[int]) -> dict[int, int]:
        """Where among these keys it stands, and with which of its embeddings."""
        rows = enumerate(self._first_key - key for key in keys)
        return {place: row for place, row in rows if 0 <= row < self._count}

    @property
    def is_encoded(self) -> bool:
        return isinstance(self._embeddings, Tensor)

    def embeddings(self) -> Tensor:
        if not isinstance(self._embeddings, Tensor):
            self._embeddings = self._embeddings()
            self._on_encode()
        return self._embeddings


Prepared = dict[str, list[PromptImage]]
"""One call's images by digest, which its options share even when nothing is cached."""


class ImageInputs:
    def __init__(self, tower: Tower, image_token_text: str, *, caches: bool) -> None:
        self._tower, self._image_token_text = tower, image_token_text
        self.image_token = tower.image_token
        self.encoded_pictures = 0
        kept: LRUCache[tuple[str, Hashable], list[PromptImage]] = LRUCache(
            KEPT_BYTES * caches, lambda row: sum(p.size for p in row)
        )
        # By namespace too, or one tenant could time whether another has sent an image.
        self._images = cached(
            kept, lambda visual, namespace: (visual.digest, namespace), condition=threading.Condition()
        )(lambda visual, namespace: self._process(visual))

    def encode(
        self,
        text: str,
        visuals: Sequence[Visual],
        tokenise: Callable[[str], list[int]],
        prepared: Prepared,
        namespace: Hashable = None,
    ) -> tuple[list[int], list[PromptImage]]:
        """Images and videos each fill their own kind of mark, in order: a template may regroup the kinds."""
        pattern = marks_of(visuals)
        marks = pattern.findall(text)
        queues = {
            mark: [one for one in visuals if one.mark == mark] for mark in {one.mark for one in visuals}
        }
        for mark, queue in queues.items():
            if marks.count(mark) != len(queue):
                raise ValueError(
                    f"the prompt has {marks.count(mark)} {mark} marks for {len(queue)} of that kind"
                )
        tokens = tokenise(pattern.sub(lambda _: self._image_token_text, text))
        if tokens.count(self.image_token) != len(marks):
            raise ValueError(f"the model's token {self._image_token_text} does not match the prompt's marks")
        prepared |= {
            visual.digest: self._images(visual, namespace)
            for visual in visuals
            if visual.digest not in prepared
        }
        rows = [prepared[queues[mark].pop(0).digest] for mark in marks]
        spellings = ([key for image in row for key in image.keys] for row in rows)
        keys = [
            key for token in tokens for key in (next(spellings) if token == self.image_token else [token])
        ]
        return keys, [image for row in rows for image in row]

    def forget(self) -> None:
        self._images.cache_clear()

    def _count_encoding(self) -> None:
        self.encoded_pictures += 1

    def _process(self, visual: Visual) -> list[PromptImage]:
        tower, frames = self._tower, list(map(decode, visual.frames))
        rest = (self.image_token, tower.config.text_config.hidden_size, self._count_encoding)
        if visual.is_video and (whole := tower.video(frames)):
            return [PromptImage(visual, whole, *rest)]
        return [
            PromptImage(Visual((data,)), tower.image(frame), *rest)
            for data, frame in zip(visual.frames, frames, strict=True)
        ]
