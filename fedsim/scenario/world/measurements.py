"""The keys by which a tier names its measurements: recordings of links, and tables of devices."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from fedsim.scenario.file_keys import Encoding, TimeZone
from fedsim.scenario.tables import ExistingPath, Table, as_list
from fedsim.scenario.units import RATE, Delay, Duration, TimeUnit
from fedsim.scenario.world.figures import FORMATTED, Spread, spread_parser

Measured = Literal["compute", "uplink", "downlink", "round_trip", "memory"]


class TracedLink(Table):
    """A link whose rate follows a recording."""

    trace: Annotated[list[ExistingPath], BeforeValidator(as_list)] = Field(
        min_length=1, description="A Mahimahi trace or a log of throughput. Of a list, each device takes one."
    )
    unit: str | None = Field(None, description="The unit of a log's rates, where its header names none.")
    offset: Delay | None = Field(None, description="Where all devices start. Default: each at its own place.")
    columns: dict[Literal["time", "rate", "uplink", "downlink", "direction", "device"], str] = Field(
        {}, description='The column of a role, where its name does not say; "" if there is none.'
    )
    max_gap: Duration | None = Field(
        None, description="A longer step between two rows is a pause in the recording, and is cut out."
    )
    time_unit: TimeUnit | None = Field(
        None, description="The unit of times given as numbers. Default: what the header says, or seconds."
    )
    day_first: bool | None = Field(
        None, description="Whether 03/04/2020 is in April, where no date shows it."
    )
    time_zone: TimeZone | None = Field(None, description="The zone of times that name none.")
    encoding: Encoding = Field("utf-8", description="How the file's text is stored.")

    def format(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def _link(value: Any, info: ValidationInfo) -> Spread | TracedLink:
    if isinstance(value, str) and not RATE.accepts(value) and re.search(r"\.[A-Za-z]\w*$", value):
        value = {"trace": value}
    if isinstance(value, dict) and not {"median", "sigma"} & set(value):
        return TracedLink.model_validate(value, context=info.context)
    return spread_parser(RATE)(value)


Link = Annotated[Spread | TracedLink, PlainValidator(_link), FORMATTED]


class Capacity(Table):
    """A table of measured devices. Each device of the tier takes one whole row."""

    path: ExistingPath = Field(description="The table's file.")
    columns: dict[Literal[Measured, "share"], str] = Field(
        {}, description='The column of a key, where its name does not say; "" if there is none.'
    )
    units: dict[Measured, str] = Field({}, description="The unit of a key, where the file does not say.")
    encoding: Encoding = Field("utf-8", description="How the file's text is stored.")


def _path_alone(value: Any) -> Any:
    return {"path": value} if isinstance(value, str | Path) else value


CapacityOrPath = Annotated[Capacity, BeforeValidator(_path_alone)]
