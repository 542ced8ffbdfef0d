"""The `task` table: the data and the model. Only a model that is a bare size can go without data."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, TypeAdapter, model_validator

from fedsim.scenario.learning.dataset import DatasetChoice, Passed
from fedsim.scenario.learning.partition import PartitionChoice
from fedsim.scenario.tables import Choice, Count, Plugin, Positive, Share, Table, as_list
from fedsim.scenario.units import SIZE, Size

MAX_SILOS = 100

_MOST_LAYERS = 1000
Width = Annotated[Count, Field(le=10**12)]


class Mlp(Table):
    """Dense layers with ReLU."""

    kind: Literal["mlp"] = "mlp"
    hidden: list[Width] = Field([32], max_length=_MOST_LAYERS, description="The widths of the hidden layers.")


class Cnn(Table):
    """5×5 convolutions, each with ReLU and 2×2 pooling, then one linear layer."""

    kind: Literal["cnn"] = "cnn"
    channels: list[Width] = Field(
        [16, 32], min_length=1, max_length=_MOST_LAYERS, description="The channels of each convolution."
    )


class Conv1d(Table):
    """For signals: convolutions over time, each with ReLU, then the mean over time and one linear layer."""

    kind: Literal["conv1d"] = "conv1d"
    channels: list[Width] = Field(
        [32, 32], min_length=1, max_length=_MOST_LAYERS, description="The channels of each convolution."
    )


class Lstm(Table):
    """For words: an embedding, one LSTM layer, and the same embedding again as the output layer."""

    kind: Literal["lstm"] = "lstm"
    embedding: Width = Field(48, description="The width of a word's embedding.")
    hidden: Width = Field(96, description="The width of the LSTM.")


class SizeOnly(Table):
    """No model and no data: a timing-only run."""

    kind: Literal["size"] = "size"
    bytes: Size = Field(le=4 * 10**9, description="The size of the model, as 32-bit floats.")
    flops_per_example: Positive | None = Field(
        None,
        ge=1e-30,
        le=1e30,
        description="The cost of training on one example. Default: 6 for each parameter.",
    )
    frozen: Size | None = Field(
        None, le=10**12, description="The size of further weights that are frozen, and so do not travel."
    )


def _memory(value: object) -> object:
    return value if value in ("counted", "copies") else TypeAdapter(Size).validate_python(value)


def _written(memory: str | int) -> str:
    return memory if isinstance(memory, str) else SIZE.format(memory)


class TaskTable(Table):
    dataset: DatasetChoice = Field(None, description="The data.")
    partition: PartitionChoice | None = Field(
        None,
        description="How examples are dealt to devices. Default: by user if the data has users, else `iid`.",
    )
    examples_per_device: Count | None = Field(
        None,
        le=10**7,
        description="The examples that a device holds. Default: an equal share of the dataset, and at least "
        "20. By user: the most that a device takes of its user's examples.",
    )
    test_share: Share = Field(
        0.2, gt=0, lt=1, description="The users, or else examples, held out of data that has no test set."
    )
    validation_share: Share | None = Field(
        None,
        gt=0,
        lt=1,
        description="The training users, or else examples, set aside for scores such as `validation_loss`.",
    )
    fresh_augmentation: bool = Field(
        True, description="Draw a Dataset's random transform at each visit, and not once for all."
    )
    model: Annotated[Mlp | Cnn | Conv1d | Lstm | SizeOnly | Passed | Plugin, Choice()] = Field(
        Mlp(), description="The model."
    )
    loss: Annotated[Passed | Plugin | None, Choice()] = Field(
        None, description="Your own, as `module:Object`. Default: cross-entropy, or mean squared error."
    )
    metrics: Annotated[Passed | Plugin | None, Choice()] = Field(
        None,
        description="Your own, as `module:function`, from outputs and labels to numbers by name. Or a "
        "torchmetrics class.",
    )

    memory: Annotated[
        Literal["counted", "copies"] | int, BeforeValidator(_memory), PlainSerializer(_written)
    ] = Field(
        "counted",
        description="What training needs on a device: a size, or `counted` from the model, or `copies` for "
        "only three copies of it.",
    )
    local: Annotated[list[str], BeforeValidator(as_list)] = Field(
        [], description='Patterns of the names of tensors that never leave a device, such as `["head.*"]`.'
    )
    local_test_share: Share = Field(
        0.2, lt=1, description="With `local`: the part of its examples on which a device is scored."
    )
    widths: dict[str, Annotated[Share, Field(gt=0)]] = Field(
        {}, description="By tier: the width of its model, as a share of the whole model's."
    )
    download_frozen: bool = Field(
        False, description="Charge the model's frozen weights with each device's first download."
    )

    @model_validator(mode="after")
    def _needs_data(self) -> Self:
        if self.dataset is None and not isinstance(self.model, SizeOnly):
            raise ValueError('give a dataset, or model = { kind = "size", bytes = "10 MB" } for timing only')
        return self
