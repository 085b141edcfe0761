"""Lays a step's chunks out as rows, and finds the prefixes that they can attend to together."""

from array import array
from bisect import insort
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sglang_repro.inputs.devices import CPU
from sglang_repro.runtime.kernels.slot_table import Context, SlotTable
from sglang_repro.runtime.scheduling.schedule_batch import Chunk

Indices = NDArray[np.int32]

NO_WRITE = -1

# Starting a segment costs a query about as much as attending to this many keys.
MIN_SHARED_KEYS = 16


class Segment(NamedTuple):
    """Rows that attend to the keys at positions `key_begin` up to `key_end`, as far as causality allows.

    The key at position p lies in the slot `Batch.slots[slots_at + p]`.
    """

    row_begin: int
    row_end: int
    slots_at: int
    key_begin: int
    key_end: int


class Branch(NamedTuple):
    """Keys that the sorted contexts from `first` to `last` share."""

    first: int
    last: int
    key_begin: int
    key_end: int


class StateRows(NamedTuple):
    """Rows that take a recurrent state from one state slot, or from zeros at `NO_STATE`, to another."""

    row_begin: int
    row_end: int
    read: int
    write: int


@dataclass(frozen=True)
class Batch:
    tokens: NDArray[np.int64]
    """Negative where an image's embedding goes."""
    positions: Indices
    write_slots: Indices
    """Where each row's key and value go; `NO_WRITE` if the pool has them."""
    slots: Tensor
    """The slot table, on the device."""
    first_rows: list[int]
    """The first row of each chunk, in the order in which the chunks were given."""
    wholes: Indices
    """For each chunk, in the order of their rows: the fields of a `Segment` over its whole context."""
    tree: Sequence[Branch] = ()
    state_runs: Sequence[StateRows] = ()
    """In the order in which they must run, since one may read what another has written."""

    @cached_property
    def segments(self) -> Indices:
        """The same attention as `wholes`, with the shared prefixes split off."""
        return self.segments_in_steps(1)

    def segments_in_steps(self, keys: int) -> Indices:
        """For a kernel that sums so many keys at once: each shared prefix ends on a multiple of that."""
        if not self.tree:
            return self.wholes
        own, (row_begins, row_ends, slots_at) = self.wholes.copy(), self.wholes.T[:3].tolist()
        shared = []
        for first, last, begin, end in self.tree:  # Parents come first.
            begin, end = begin - begin % keys, end - end % keys
            shared.append((row_begins[first], row_ends[last], slots_at[first], begin, end))
            own[first : last + 1, 3] = end
        return np.concatenate([np.array(shared, np.int32), own[own[:, 3] < own[:, 4]]])

    @cached_property
    def spans(self) -> list[Segment]:
        """`wholes`, in the order given."""
        by_row = {fields[0]: Segment(*fields) for fields in self.wholes.tolist()}
        return [by_row[row] for row in self.first_rows]


class BatchBuilder:
    """Builds each step's batch from the last one's, so that decoding costs the same at any length."""

    def __init__(self, device: torch.device = CPU, *, share_prefixes: bool) -> None:
        self._table, self._shares_prefixes = SlotTable(device), share_prefixes
        self._order: list[Context] = []
        self._shared_lengths: dict[tuple[Context, Context], int] = {}
        self._tree: list[Branch] = []

    def build(self, chunks: Sequence[Chunk]) -> Batch:
        """The batch holds until the next one is built."""
        number_of = {context: number for number, context in enumerate(self._table.update(chunks))}
        self._rearrange(number_of)
        # Plain arrays: a decoding step has a row a chunk, and NumPy's calls would dominate.
        tokens: list[int] = []
        positions, write_slots, fields = array("i"), array("i"), array("i")
        first_rows, row = [0] * len(chunks), 0
        for context in self._order:
            chunk, first_rows[number_of[context]] = chunks[number_of[context]], row
            tokens += chunk.tokens
            at, end = chunk.start, chunk.start + len(tokens) - row
            fields.fromlist([row, row := len(tokens), context.at, 0, end])
            while at < end:
                positions.append(at)
                write_slots.append(chunk.slots[at] if at >= chunk.write_from else NO_WRITE)
                at += 1
        wholes = np.asarray(fields).reshape(len(chunks), -1)
        rows = np.array(tokens, np.int64), np.asarray(positions), np.asarray(write_slots)
        state_runs = list(_state_runs(chunks, first_rows)) if chunks[0].state_runs else ()
        return Batch(*rows, self._table.slots, first_rows, wholes, self._tree, state_runs)

    def _rearrange(self, contexts: Collection[Context]) -> None:
        """Sorted by their slots, the contexts under any tree node are neighbours, and so are their rows."""
        staying = [context for context in self._order if context in contexts]
        if len(staying) == len(self._order) == len(contexts):
            return
        self._order, placed = staying, set(staying)
        for context in contexts:
            if context not in placed:
                insort(self._order, context, key=attrgetter("entered"))
        if self._shares_prefixes:
            known, pairs = self._shared_lengths, pairwise(self._order)
            self._shared_lengths = {
                pair: known[pair] if pair in known else _shared_length(*pair) for pair in pairs
            }
            self._tree = _branches(list(self._shared_lengths.values()))


def build_batch(chunks: Sequence[Chunk], device: torch.device = CPU, *, share_prefixes: bool) -> Batch:
    """A single batch, for callers that run no series of steps."""
    return BatchBuilder(device, share_prefixes=share_prefixes).build(chunks)


def _branches(shared_with_next: list[int]) -> list[Branch]:
    """Walk the tree that the sorted contexts form. An edge too short to pay is left to its children."""
    branches = []
    subtrees = [(0, len(shared_with_next), 0)] if shared_with_next else []
    while subtrees:
        first, last, covered = subtrees.pop()
        depth = min(shared_with_next[first:last])
        if depth - covered >= MIN_SHARED_KEYS:
            branches.append(Branch(first, last, covered, depth))
            covered = depth
        ends = [index for index in range(first, last) if shared_with_next[index] == depth]
        subtrees += [(a + 1, b, covered) for a, b in pairwise([first - 1, *ends, last]) if b > a + 1]
    return branches


def _state_runs(chunks: Sequence[Chunk], first_rows: list[int]) -> Iterator[StateRows]:
    for chunk, first in zip(chunks, first_rows, strict=True):
        row = first
        for end, read, write in chunk.state_runs:
            yield StateRows(row, row := first + end - chunk.start, read, write)


def _shared_length(a: Context, b: Context) -> int:
    length = min(a.entered_length, b.entered_length)
    differs = np.frombuffer(a.entered, np.int32, length) != np.frombuffer(b.entered, np.int32, length)
    return first if differs[first := int(differs.argmax())] else length
