"""This list lives on disk once it is large, so that memory does not grow with a run."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_HELD_BYTES = 2**18


class DiskList(Generic[T]):
    """This is an append-only list, which gives back copies."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._ends = array("Q", [0])
        self._file: int | None = None
        self._written = 0
        self._held = bytearray()
        for item in items:
            self.append(item)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._ends[-1]

    def append(self, item: T) -> None:
        self._held += pickle.dumps(item)
        self._ends.append(self._written + len(self._held))
        if len(self._held) > _HELD_BYTES:
            with suppress(OSError):  # A run on a full disk must still be able to tell its score.
                self._write()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> T:
        start, end = self._ends[index], self._ends[index + 1]
        if self._file is not None and start < self._written:
            content = os.pread(self._file, end - start, start)
        else:
            content = bytes(self._held[start - self._written : end - self._written])
        item: T = pickle.loads(content)
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def _write(self) -> None:
        if self._file is None:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._file)
        if os.pwrite(self._file, self._held, self._written) == len(self._held):
            self._written += len(self._held)
            self._held.clear()
