"""The `compression` table: a chain of steps for each direction, error feedback and sub-models.

A chain is always in the order that can be built. Every kind in `Step` has its codec in
`updates/compression/assembly.py`.
"""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, WrapSerializer, model_validator

from fedsim.scenario.tables import Choice, Count, Plugin, Positive, Share, Table, as_list


class Uncompressed(Table):
    """32-bit floats."""

    kind: Literal["none"] = "none"


class Half(Table):
    """16-bit floats."""

    kind: Literal["half"] = "half"


class Quantize(Table):
    """Round each value at random to one of a few levels, without bias."""

    kind: Literal["quantize"] = "quantize"
    bits: Count = Field(8, le=8, description="Bits for each value, from 1 to 8.")
    rotate: bool = Field(False, description="First rotate the vector at random, which evens out outliers.")


class Sparse(Table):
    """Send only the largest values (`top_k`), or those at seeded random places (`random_k`)."""

    kind: Literal["top_k", "random_k"]
    share: Share = Field(0.1, gt=0, description="The part of the values that is sent.")


class Entropy(Table):
    """Run-length and Huffman coding of the bytes that the steps before it make."""

    kind: Literal["entropy"] = "entropy"
    ratio: Positive | None = Field(
        None, ge=1, description="Timing-only runs: how many times smaller this step makes a message."
    )


Step = Uncompressed | Half | Quantize | Sparse | Entropy | Plugin


def _place(step: Step) -> int:
    """In a chain: first the choice of values, then their encoding, then entropy coding."""
    return {Sparse: 0, Entropy: 2}.get(type(step), 1)


def _in_order(steps: list[Step]) -> list[Step]:
    steps = [step for step in steps if not isinstance(step, Uncompressed)]
    for first, second in pairwise(steps):
        if _place(first) >= _place(second):
            raise ValueError(
                f"{second.kind} cannot follow {first.kind}: a chain is top_k or random_k, "
                "then half or quantize, then entropy, and any of the three may be left out"
            )
    return steps


def _as_typed(steps: list[Step], serialize: Any) -> Any:
    return serialize(steps)[0] if len(steps) == 1 else serialize(steps) or "none"


Chain = Annotated[
    list[Annotated[Step, Choice()]],
    BeforeValidator(as_list),
    AfterValidator(_in_order),
    WrapSerializer(_as_typed),
]


class CompressionTable(Table):
    uplink: Chain = Field([], description="How updates are encoded: one step, or a list of them.")
    downlink: Chain = Field([], description="How the model is encoded: one step, or a list of them.")
    error_feedback: bool = Field(
        False, description="Each device adds what the uplink lost to its next update."
    )
    sub_model: Share = Field(
        1, gt=0, description="Federated dropout: the part of each hidden layer that devices get and train."
    )

    @property
    def lossy_uplink(self) -> bool:
        return any(not isinstance(step, Entropy) for step in self.uplink)

    @model_validator(mode="after")
    def _has_error_to_feed_back(self) -> Self:
        if self.error_feedback and not self.lossy_uplink:
            raise ValueError("error_feedback needs an uplink that loses something, such as top_k")
        if self.error_feedback and self.sub_model < 1:
            raise ValueError(
                "error_feedback cannot go with sub_model: a device's next sub-model has other weights"
            )
        return self
