"""Arrays that move to a temporary file when they grow large, so that a device reads only its own rows.

An array has the same values whether it is in memory or in a file.
"""

import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedsim.errors import FedsimError, InputError

MEMORY_BYTES = 500 * 10**6
_PIECE_BYTES = 16 * 10**6


class Spool:
    """Joins batches of examples."""

    def __init__(self) -> None:
        self._batches: list[NDArray[Any]] = []
        self._file: IO[bytes] | None = None
        self._empty: NDArray[Any] | None = None
        self._rows = 0
        self._bytes = 0

    def add(self, batch: NDArray[Any], origin: object = "task.dataset") -> None:
        if self._empty is None:
            self._empty = batch[:0].copy()
        if (batch.shape[1:], batch.dtype) != (self._empty.shape[1:], self._empty.dtype):
            raise InputError(
                f"{origin}: has {batch.dtype} inputs of shape {batch.shape[1:]}, but earlier ones are "
                f"{self._empty.dtype} of shape {self._empty.shape[1:]}; pad or crop them to one shape"
            )
        self._batches.append(batch)
        self._rows += len(batch)
        self._bytes += batch.nbytes
        if self._bytes > MEMORY_BYTES:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                while self._batches:
                    self._file.write(self._batches.pop(0).tobytes())
                self._file.flush()
            except OSError as error:
                raise FedsimError(
                    f"cannot keep the data in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room"
                ) from None

    def joined(self) -> NDArray[Any]:
        if self._empty is None:
            raise InputError("task.dataset: has no examples")
        if self._file is None:
            return np.concatenate(self._batches)
        with self._file:  # the mapping outlives the handle
            return np.memmap(self._file, self._empty.dtype, "r", shape=(self._rows, *self._empty.shape[1:]))


def pieces(array: NDArray[Any], rows: int | None = None) -> list[slice]:
    """Cuts `rows` rows of the array into parts that fit in memory. There is always at least one."""
    step = max(1, _PIECE_BYTES // max(1, array[:1].nbytes))
    total = len(array) if rows is None else rows
    return [slice(start, start + step) for start in range(0, max(1, total), step)]


def take(array: NDArray[Any], rows: NDArray[np.integer]) -> NDArray[Any]:
    if np.array_equal(rows, np.arange(len(array))):
        return array
    spool = Spool()
    for piece in pieces(array, len(rows)):
        spool.add(np.asarray(array[rows[piece]]))
    return spool.joined()
