"""The dataset of vertical training: either the built-in example, or a holder with at least one party."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedsim.scenario.learning.files import TableFiles
from fedsim.scenario.tables import Count, ExistingPath


class Vertical(TableFiles):
    """Parties hold different columns of the same rows. Default: scikit-learn's breast-cancer table, split."""

    kind: Literal["vertical"] = "vertical"
    holder: ExistingPath | None = Field(None, description="The table of the party that holds the labels.")
    parties: list[ExistingPath] = Field([], max_length=100, description="The other parties' tables.")
    id: str = Field("id", description="The column that identifies a row in every table.")
    label: str = Field("label", description="The holder's column to predict.")
    columns: dict[Literal["id", "label"], str] = Field(
        {}, description="Another way to give `id` and `label`."
    )
    features: list[str] | None = Field(
        None, min_length=1, description="The input columns, of whichever table. Default: all others."
    )
    embedding: Count = Field(8, le=10_000, description="The values that a party sends for each row.")

    @model_validator(mode="after")
    def _has_both_sides(self) -> Self:
        if (self.holder is None) != (not self.parties):
            raise ValueError("give both holder and parties")
        return self
