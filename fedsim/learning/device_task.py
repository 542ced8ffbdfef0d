"""A real device's side of a task: the model and its own examples, without the server's dataset.

Its examples are read by the server's schema, so that inputs and classes mean the same on every device.
"""

from pathlib import Path

import numpy as np

from fedsim.errors import InputError
from fedsim.io.files import read_text
from fedsim.io.reading import Reading
from fedsim.learning.data.device_data import OwnData
from fedsim.learning.data.label_forms import class_numbers, label_form
from fedsim.learning.data.pool import Examples
from fedsim.learning.data.readers.arrays import read_npz
from fedsim.learning.data.readers.cells import read_tables
from fedsim.learning.data.readers.tables import table_examples
from fedsim.learning.data.readers.user_files import data_files
from fedsim.learning.data.readers.voices import voice_examples
from fedsim.learning.data.readers.wisdm import read_wisdm
from fedsim.learning.data.readers.words import read_messages, text_examples
from fedsim.learning.data.schema import Schema, numbered_classes, plain_schema
from fedsim.learning.learner import build_learner
from fedsim.learning.models.weights import layout_of
from fedsim.learning.objects import Objects
from fedsim.learning.training.assembly import assemble_training
from fedsim.scenario.learning import dataset as kinds
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Plugin

_IMAGE_SIDES = {"digits": 8, "mnist": 28, "fashion-mnist": 28}


def _known_schema(scenario: Scenario, path: Path) -> Schema:
    assert scenario.task.dataset is not None
    if side := _IMAGE_SIDES.get(scenario.task.dataset.kind):
        return Schema((1, side, side), numbered_classes(10))
    if isinstance(scenario.task.model, Plugin | kinds.Passed) and path.suffix.lower() == ".npz":
        examples, _ = _read_npz(scenario, path)
        return plain_schema(examples.inputs, examples.labels)
    raise InputError("this task needs the server's schema: write it there with `fedsim data schema SCENARIO`")


def _read_npz(scenario: Scenario, path: Path) -> tuple[Examples, Reading]:
    choice = scenario.task.dataset
    return read_npz(path, choice if isinstance(choice, kinds.Folders | kinds.Silos) else kinds.Columns())


def _read_examples(scenario: Scenario, path: Path, schema: Schema) -> tuple[Examples, Reading]:
    if path.suffix.lower() == ".npz":
        return _read_npz(scenario, path)
    choice = scenario.task.dataset
    if isinstance(choice, kinds.Text) and path.suffix.lower() != ".txt":
        messages, reading = read_messages(path, choice, has_users=False)
        return text_examples((text for _, text in messages), schema), reading
    if isinstance(choice, kinds.Words):
        lines = read_text(path, choice.encoding).splitlines()
        return text_examples(lines, schema), Reading(path, form="a message on each line")
    if isinstance(choice, kinds.Fsdd | kinds.Voices):
        reading = Reading(path, form="WAV files of the speaker that it is named after")
        return voice_examples(path, schema), reading
    if isinstance(choice, kinds.Wisdm):
        return read_wisdm(path, choice)
    if isinstance(choice, kinds.Columns) and schema.columns:
        files = data_files(path) if path.is_dir() else [path]
        return table_examples(
            (table for file in files for table in read_tables(file, choice)), choice, schema, path
        )
    raise InputError(f"{path}: give this task's examples as an .npz file with `inputs` and `labels`")


def _fitted(examples: Examples, schema: Schema, path: Path) -> Examples:
    inputs = examples.inputs
    labels = examples.labels
    if not len(examples):
        raise InputError(f"{path}: has no examples")
    if (1, *inputs.shape[1:]) == schema.shape:  # images without their one channel
        inputs = inputs[:, None]
    if (form := label_form(inputs, labels)) and schema.classes and not schema.label_shape:
        labels = class_numbers(labels, form)
    if (inputs.shape[1:], labels.shape[1:]) != (schema.shape, schema.label_shape):
        raise InputError(
            f"{path}: an example has inputs of shape {inputs.shape[1:]} and labels of shape "
            f"{labels.shape[1:]}, but the task takes {schema.shape} and {schema.label_shape}"
        )
    if schema.classes is None:
        return Examples(inputs, labels.astype(np.float32))
    if labels.dtype.kind == "f" or labels.max() >= len(schema.classes):
        raise InputError(f"{path}: the labels should be whole numbers from 0 to {len(schema.classes) - 1}")
    return Examples(inputs, labels)


class DeviceTask:
    """Has the `layout`, `trainer`, `data`, `classes`, `notes` and `flops_per_example` of a task."""

    def __init__(
        self,
        scenario: Scenario,
        path: Path,
        schema: Schema | None = None,
        objects: Objects | None = None,
        tier: str = "",
    ) -> None:
        if scenario.timing_only:
            raise InputError("this scenario is for timing only: it has no model to train")
        if not path.exists():
            raise InputError(f"{path} does not exist")
        schema = schema or _known_schema(scenario, path)
        if not schema.shape:
            raise InputError("this task's examples are dicts, which a real device cannot read from a file")
        examples, reading = _read_examples(scenario, path, schema)
        examples = _fitted(examples, schema, path)
        learner = build_learner(scenario, schema, examples, objects or Objects())
        self.notes = reading.lines()
        self.data = OwnData(examples)
        self.classes = None if schema.classes is None else len(schema.classes)
        self.layout = layout_of(learner.module)
        self.flops_per_example = learner.cost.flops
        self.training = assemble_training(scenario, learner, self.data, [tier])
        self.trainer = self.training.trainer
