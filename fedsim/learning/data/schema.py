"""What a model's inputs and outputs mean: enough to build it, and to read more data the same way.

A schema is stored as JSON. New fields have defaults, so that every earlier schema file still opens.
"""

from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.learning.data.label_forms import LabelForm, label_form
from fedsim.learning.data.spool import pieces

SCHEMA_FILE = "schema.json"
_MOST_CLASSES = 10**6


class Scaling(msgspec.Struct, frozen=True):
    """The mean and standard deviation of each feature or channel."""

    mean: list[float]
    deviation: list[float]

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        values = values[:, None] if values.ndim == 1 else values
        axes = (0, *range(2, values.ndim))
        count = values.size // values.shape[1]
        mean = sum(values[piece].sum(axes, np.float64, keepdims=True) for piece in pieces(values)) / count
        squares = sum(np.square(values[piece] - mean).sum(axes) for piece in pieces(values))
        deviation = np.sqrt(squares / count)
        return cls(np.ravel(mean).tolist(), np.where(deviation > 0, deviation, 1).tolist())


class Schema(msgspec.Struct, frozen=True, omit_defaults=True):
    shape: tuple[int, ...]
    """Of one example's inputs."""
    classes: list[str] | None = None
    """What each output stands for; for text, the vocabulary. None for regression."""
    label_shape: tuple[int, ...] = ()
    columns: dict[str, list[str] | None] = {}
    """A table's input columns in order. One with categories gives an input of 0 or 1 for each."""
    input_scaling: Scaling | None = None
    label_scaling: Scaling | None = None
    label_form: LabelForm | None = None
    """How class labels were given, if not as class numbers."""
    step: float | None = None
    """The time between two of a window's readings, in the unit of the table's column of times."""

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


def read_schema(path: Path) -> Schema:
    """From the file, or from the run folder that holds it."""
    path = path / SCHEMA_FILE if path.is_dir() else path
    try:
        return msgspec.json.decode(path.read_bytes(), type=Schema)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except msgspec.MsgspecError as error:
        raise InputError(f"{path}: is not a schema that fedsim wrote: {error}") from None


def numbered_classes(count: int) -> list[str]:
    if count > _MOST_CLASSES:
        raise InputError(f"task.dataset: the label {count - 1} is no class; give quantities as floats")
    return [str(label) for label in range(count)]


def plain_schema(inputs: NDArray[Any], *labels: NDArray[Any], are_quantities: bool = False) -> Schema:
    """For arrays that are ready for the model: whole-number labels and one-hot labels are classes."""
    shape = inputs.shape[1:]
    label_shape = labels[0].shape[1:]
    form = None if are_quantities else label_form(inputs, *labels)
    if form is None and labels[0].dtype.kind == "f":
        scaling = Scaling.of(labels[0].reshape(len(labels[0]), -1))
        return Schema(shape, None, label_shape, label_scaling=scaling)
    count = max(int(each.max(initial=0)) for each in labels) + 1
    if form in ("one-hot", "one-hot floats"):
        count = label_shape[0]
    return Schema(shape, numbered_classes(count), () if form else label_shape, label_form=form)
