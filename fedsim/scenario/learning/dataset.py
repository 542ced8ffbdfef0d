"""The choices for `task.dataset`. A key that is left out reads a file in its usual form."""

from typing import Annotated, Literal

from pydantic import Field

from fedsim.scenario.learning.files import TableFiles, TextFiles
from fedsim.scenario.learning.vertical import Vertical
from fedsim.scenario.tables import Choice, Count, ExistingPath, Plugin, Positive, Table


class Digits(Table):
    """scikit-learn's 8×8 digits, which need no download."""

    kind: Literal["digits"] = "digits"


class NamedImages(Table):
    """Downloaded once, and checked against a checksum."""

    kind: Literal["mnist", "fashion-mnist"]


class Idx(Table):
    """A folder with the four idx files, named as MNIST's are."""

    kind: Literal["idx"] = "idx"
    path: ExistingPath = Field(description="The folder.")


class Columns(TableFiles):
    """How the rows of a table become examples."""

    label: str = Field("label", description="The column to predict.")
    features: list[str] | None = Field(
        None, min_length=1, description="The input columns. Default: all but the label and the user."
    )
    regression: bool | None = Field(
        None, description="Whether the label is a quantity. Default: if it has fractions."
    )
    window: Count | None = Field(
        None, le=100_000, description="Rows are sensor readings, and this many in a row make one example."
    )
    columns: dict[Literal["label", "user", "time"], str] = Field(
        {},
        description='The column of each role, as in `{ label = "y", time = "ts" }`. With `window`, `time` '
        'sorts the readings and brings them to one rate. `""` leaves a user or time column out.',
    )
    day_first: bool | None = Field(None, description="Whether 01/02/2024 in `columns.time` is in February.")


class Tabular(Columns):
    """A CSV or Parquet file with one example in each row."""

    kind: Literal["table"] = "table"
    path: ExistingPath = Field(description="The file, or a folder of its parts.")
    user: str | None = Field(None, description="The column that says whose row it is.")


class Folders(Columns):
    """A folder with one file, or one folder of files, for each user: CSV, Parquet or .npz."""

    kind: Literal["folders"] = "folders"
    path: ExistingPath = Field(description="The folder.")


class Silos(Columns):
    """Named participants, each with its own file, on the profile's tier of the same name if there is one."""

    kind: Literal["silos"] = "silos"
    path: ExistingPath | None = Field(
        None, description="A folder with a file for each silo. Default: an example made of digits."
    )


class Leaf(TextFiles):
    """LEAF's JSON, with numbers as inputs."""

    kind: Literal["leaf"] = "leaf"
    path: ExistingPath = Field(description="A file, a folder of them, or a folder with `train` and `test`.")


class Words(TextFiles):
    vocabulary: Count = Field(2000, le=10**6, description="How many of the most frequent words are known.")
    length: Count = Field(20, le=10_000, description="The words in one example.")


class Shakespeare(Words):
    """Next-word prediction, with each speaking role as a user."""

    kind: Literal["shakespeare"] = "shakespeare"
    path: ExistingPath | None = Field(None, description="A text of speeches. Default: downloaded once.")


class Text(Words, TableFiles):
    """Next-word prediction on a CSV or Parquet file of users' messages."""

    kind: Literal["text"] = "text"
    path: ExistingPath = Field(description="The file.")
    text: str = Field("text", description="The column with the message.")
    user: str = Field("user", description="The column that says who wrote it.")
    columns: dict[Literal["text", "user"], str] = Field(
        {}, description="Another way to give `text` and `user`."
    )


class Fsdd(Table):
    """Speaker recognition on the Free Spoken Digit Dataset."""

    kind: Literal["fsdd"] = "fsdd"
    path: ExistingPath | None = Field(None, description="Its folder or archive. Default: downloaded once.")


class Voices(Table):
    """Speaker recognition on WAV files, in one folder for each speaker."""

    kind: Literal["voices"] = "voices"
    path: ExistingPath = Field(description="The folder that holds the speakers' folders, or its archive.")


class Wisdm(TableFiles):
    """Six activities from the watch accelerometers of the WISDM dataset."""

    kind: Literal["wisdm"] = "wisdm"
    path: ExistingPath | None = Field(
        None, description="Its archive, or a file or folder of readings. Default: downloaded once."
    )
    window: Count = Field(100, le=100_000, description="The readings in one example, at 20 a second.")
    columns: dict[Literal["user", "label", "time", "x", "y", "z"], str] = Field(
        {}, description='The column of each role, by name or as "1", "2", ... Default: as published.'
    )
    rates: dict[str, Annotated[Positive, Field(ge=1, le=10_000)]] = Field(
        dict.fromkeys(("1637", "1638", "1639", "1640"), 50),
        description="For a copy without times: the rate in Hz of each wearer who was not recorded at 20.",
    )


class Passed(Table):
    """Stands, in a run folder, for an object that was passed to `fedsim.run`."""

    kind: Literal["passed"] = "passed"
    name: str = Field("", description="What the object was called.")


Dataset = (
    Digits | NamedImages | Idx | Tabular | Folders | Silos | Leaf
    | Shakespeare | Text | Fsdd | Voices | Wisdm | Vertical | Passed | Plugin
)  # fmt: skip
DatasetChoice = Annotated[Dataset | None, Choice()]
