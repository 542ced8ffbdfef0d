"""The `network` table: the server's links and every connection's settings. Tiers have their own links."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsim.clock import SECOND
from fedsim.errors import suggest
from fedsim.scenario.tables import Positive, Table
from fedsim.scenario.units import Delay, Duration, Rate, Size

BROKER_PRESETS = {
    # "AWS IoT Core endpoints and quotas": throughput and publish requests per second per connection.
    "aws-iot": {"throughput": "512 KiB/s", "publishes_per_second": 100},
    # "Azure Event Grid quotas and limits": MQTT bandwidth and publishing requests per session. The broker
    # takes 1,000 publishes a second, but delivers 100.
    "azure-event-grid": {"throughput": "1 MB/s", "publishes_per_second": 100},
}


def _version(value: object) -> object:
    return ("1.3" if value else "none") if isinstance(value, bool) else str(value).lower()


def _preset(value: object) -> Any:
    if isinstance(value, dict) and "kind" in value:  # as `--set` leaves a preset with one quota changed
        return _preset(str(value["kind"])) | {key: each for key, each in value.items() if key != "kind"}
    if not isinstance(value, str):
        return value
    if (name := value.strip().lower()) not in BROKER_PRESETS:
        raise ValueError(f"unknown preset {value!r}; {suggest(name, BROKER_PRESETS)}")
    return BROKER_PRESETS[name]


class BrokerLimits(Table):
    """What a managed broker allows one connection in each direction."""

    throughput: Rate | None = Field(None, description="For one connection, each way. Default: unlimited.")
    publishes_per_second: Positive | None = Field(
        None, ge=1e-3, description="For one connection, each way. Default: unlimited."
    )

    @model_validator(mode="after")
    def _check_some(self) -> Self:
        if not (self.throughput or self.publishes_per_second):
            raise ValueError("give throughput, publishes_per_second or both")
        return self


class Cdn(Table):
    """Devices download the model from it, and the server sends it each version once."""

    round_trip: Delay | None = Field(None, description="From a device to it and back. Default: the tier's.")
    egress: Rate | None = Field(None, description="Shared by all downloads. Default: unlimited.")


class NetworkTable(Table):
    transport: Literal["tcp", "ideal"] = Field(
        "tcp", description="`ideal` has no slow start: a transfer has its link's full rate at once."
    )
    congestion_control: Literal["cubic", "bbr"] = Field("cubic", description="How TCP answers lost packets.")
    server_ingress: Rate | None = Field(None, description="Shared by all uploads. Default: unlimited.")
    server_egress: Rate | None = Field(None, description="Shared by all downloads. Default: unlimited.")
    keep_alive: Duration = Field(
        60 * SECOND, description="How long the server takes to learn of a lost device."
    )
    tls: Annotated[Literal["none", "1.2", "1.3"], BeforeValidator(_version)] = Field(
        "none", description="The TLS handshake that a virtual device pays for on each connection."
    )
    certificates: Size = Field(
        450, le=10**5, description="What the broker's certificates add to that handshake, over `tcp`."
    )
    interrupted: Literal["resume", "restart"] = Field(
        "resume", description="Whether an interrupted transfer goes on from its last whole frame."
    )
    cdn: Cdn | None = Field(None, description="A content delivery network for the model's downloads.")
    broker_limits: Annotated[BrokerLimits | None, BeforeValidator(_preset)] = Field(
        None,
        description=f"A managed broker's quotas: {', '.join(f'`{n}`' for n in BROKER_PRESETS)} or a table.",
    )
