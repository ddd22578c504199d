"""Compact storage for millions of short records. As Python objects, they would take many times their file's size."""

import copy
import hashlib
import heapq
import zlib
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, groupby
from typing import Any, Self, overload

import numpy as np

FIELD_SEPARATOR = b"\xff"  # never occurs in UTF-8
SORT_BATCH_SIZE = 2**14
INDEX_BITS = 32
INDEX_MASK = 2**INDEX_BITS - 1


class PackedRecords[T](Sequence[T]):
    """A sequence that stores each record's text fields in one buffer, and builds the record when it is accessed."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._offsets = array("I", [0])
        self._selection: Sequence[int] | None = None

    @abstractmethod
    def build_record(self, fields: list[str]) -> T:
        """Build a record from the `fields` that were passed to `append_fields`."""

    def append_fields(self, fields: Iterable[str]) -> None:
        """Append one record with the text `fields`."""
        self._buffer += FIELD_SEPARATOR.join([field.encode(errors="surrogatepass") for field in fields])
        self._offsets.append(len(self._buffer))

    def get_fields(self, index: int) -> list[str]:
        """Return the text fields of the record at `index`."""
        stored_index = self._get_stored_indices()[index]
        encoded = self._buffer[self._offsets[stored_index] : self._offsets[stored_index + 1]]
        return [field.decode(errors="surrogatepass") for field in encoded.split(FIELD_SEPARATOR)]

    def select_records(self, indices: Iterable[int]) -> Self:
        """Return a view of the records at `indices` that shares this buffer."""
        view = copy.copy(self)
        view._selection = array("I", map(self._get_stored_indices().__getitem__, indices))
        return view

    def _get_stored_indices(self) -> Sequence[int]:
        return range(len(self._offsets) - 1) if self._selection is None else self._selection

    def __len__(self) -> int:
        return len(self._get_stored_indices())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> T | Self:
        if isinstance(index, slice):
            return self.select_records(range(len(self))[index])
        return self.build_record(self.get_fields(index))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(left == right for left, right in zip(self, other, strict=True))

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        """Identify the content, because cache keys are computed from this string."""
        digest = hashlib.sha256()
        for record in self:
            digest.update(repr(record).encode())
        return f"<{type(self).__name__} of {len(self)} records, sha256={digest.hexdigest()}>"


class HashIndex:
    """A multimap from keys to record indices, at 8 bytes an entry. Keys are not stored, so callers compare them."""

    def __init__(self, entries: Iterable[tuple[str, int]]) -> None:
        packed = array("Q", (_hash_key(key) << INDEX_BITS | index for key, index in entries))
        self._entries = np.frombuffer(packed, np.uint64)
        self._entries.sort()

    def find_candidates(self, key: str) -> list[int]:
        """Return the indices whose key has the same hash as `key`, in ascending order."""
        lowest = _hash_key(key) << INDEX_BITS
        start = self._entries.searchsorted(np.uint64(lowest))
        stop = self._entries.searchsorted(np.uint64(lowest | INDEX_MASK), side="right")
        return sorted({entry & INDEX_MASK for entry in self._entries[start:stop].tolist()})

    def iter_collisions(self) -> Iterator[list[int]]:
        """Yield each group of two or more indices whose keys have the same hash."""
        for _, group in groupby(map(int, self._entries), lambda entry: entry >> INDEX_BITS):
            if len(indices := [entry & INDEX_MASK for entry in group]) > 1:
                yield indices


def sort_indices(indices: Iterable[int], key: Callable[[int], Any]) -> Iterator[int]:
    """Sort `indices` stably by `key`, but hold only one batch of keys in memory."""
    runs = [array("I", sorted(batch, key=key)) for batch in batched(indices, SORT_BATCH_SIZE, strict=False)]
    return heapq.merge(*runs, key=key)


def _hash_key(key: str) -> int:
    return zlib.crc32(key.encode(errors="surrogatepass"))
