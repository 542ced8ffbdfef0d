"""Writes and reads a run's whole state between two rounds.

A file is replaced in one step, so it is always whole. Reading changes nothing on disk: a file of format 1
stays as it is until the next write.
"""

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.results.folder import write_atomically
from fedsim.scenario.scenario import Scenario
from fedsim.state import format1
from fedsim.state.bindings import Unreadable, Unstorable
from fedsim.state.files import CHECKPOINT, FileKind, decode_blocks, encode_file, first_line
from fedsim.state.parts import capture, restore

NAME = "checkpoint.bin"


@contextmanager
def reading(path: Path, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{path}: {error}{advice}") from None


def write_state(path: Path, kind: FileKind, part: Any) -> None:
    """Raises Unstorable, and leaves the file as it was, if the state holds what has no record."""
    write_atomically(path, encode_file(kind, capture(part)))
    folder = os.open(path.parent, os.O_RDONLY)  # a power cut must not bring back the file before
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def read_state(path: Path, kind: FileKind, part: Any) -> int | None:
    """Returns the format of the file, or None if there is no such file."""
    if not path.exists():
        return None
    with reading(path), path.open("rb") as file:
        if (line := first_line(file)) == format1.HEADER:
            restore(part, format1.read_snapshot(file))
            return 1
        kind.check(line)
        restore(part, decode_blocks(file))
        return kind.version


class Checkpoints:
    def __init__(self, folder: Path, scenario: Scenario, required: bool = False) -> None:
        """Unless they are `required`, a run whose state cannot be written goes on with a warning."""
        self._path = folder / NAME
        self._required = required
        self._interval = scenario.run.checkpoint_every / SECOND
        self._written = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._written >= self._interval

    def write(self, part: Any) -> None:
        self._written = time.monotonic()
        try:
            write_state(self._path, CHECKPOINT, part)
        except Unstorable as error:
            advice = (
                "list what a plug-in must keep in its attribute `saved`, and keep a model as its state_dict()"
            )
            problem = f"no checkpoint was written, since {error}: {advice}"
            if self._required:
                raise InputError(problem) from None
            warnings.warn(problem, stacklevel=1)

    def restore(self, part: Any) -> int | None:
        """Returns the format of the checkpoint, or None if there is none."""
        return read_state(self._path, CHECKPOINT, part)
