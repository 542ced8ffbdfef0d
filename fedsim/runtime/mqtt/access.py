"""Where the broker is and how to get in. Kept apart from the scenario, which is copied to run folders."""

import asyncio
import logging
import random
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from fedsim.errors import InputError
from fedsim.runtime.mqtt.connection import ConnectionFailed, NotLetIn, Unanswered
from fedsim.scenario.files import read_toml
from fedsim.scenario.run import RunTable, without_credentials
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import ExistingPath, Table, validate

log = logging.getLogger("fedsim")
FIRST_PAUSE = 0.5
_HANG_UPS = 3


def bracketed(host: str) -> str:
    """As it is written before a port."""
    return f"[{host}]" if ":" in host else host


class AccessFile(Table):
    broker: str = Field(description="An `mqtt://` or `mqtts://` URL.")
    username: str | None = None
    password: str | None = Field(None, repr=False)
    authority: ExistingPath | None = Field(None, description="Who signed the broker's certificate.")
    certificate: ExistingPath | None = Field(None, description="This client's.")
    key: ExistingPath | None = Field(None, description="The certificate's private key.")

    @model_validator(mode="before")
    @classmethod
    def _password_is_text(cls, values: Any) -> Any:
        if not isinstance(values.get("password", ""), str):  # the usual message would show it
            raise ValueError("password must be in quotes")
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.broker.lower().startswith(("mqtt://", "mqtts://")):
            raise ValueError("broker is not an mqtt:// or mqtts:// URL")
        if not self.broker.lower().startswith("mqtts") and (self.authority or self.certificate):
            raise ValueError("certificates need an mqtts:// broker")
        if self.key and not self.certificate:
            raise ValueError("key needs certificate")
        if self.password and not self.username:
            raise ValueError("password needs username")
        return self


@dataclass(frozen=True)
class Access:
    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """For `connection.connect`."""
    authority: Path | None = None
    own_broker: str = ""
    """The name of a broker that this process has started."""

    @property
    def shown(self) -> str:
        return without_credentials(self.url)


def load_access(path: Path | None, scenario: Scenario) -> Access:
    """Without a file, `run.broker` says it all."""
    if path is None:
        return Access(scenario.run.broker)
    file = validate(AccessFile, read_toml(path), str(path), path.parent)
    url = validate(RunTable, {"broker": file.broker}, str(path), path.parent).broker
    options: dict[str, Any] = {"username": file.username, "password": file.password} if file.username else {}
    if url.lower().startswith("mqtts"):
        try:
            context = ssl.create_default_context(cafile=file.authority)
            options["tls_context"] = context
            if file.certificate:
                context.load_cert_chain(file.certificate, file.key, password="")
        except OSError as error:
            raise InputError(
                f"{path}: certificates and key must be matching, unencrypted PEM files: {error}"
            ) from None
    return Access(url, options, file.authority)


class Backoff:
    """Pauses between tries to reach the broker. Full jitter, so that a fleet does not come back at once."""

    def __init__(self, access: Access, longest: float, quiet: bool = False) -> None:
        self._broker = access.shown
        self._longest = longest
        self._quiet = quiet
        self._failures = 0
        self._hang_ups = 0
        self._has_connected = False

    def connected(self) -> None:
        if self._failures and not self._quiet:
            log.info("Connected to %s.", self._broker)
        self._failures = 0
        self._has_connected = True

    def next_pause(self) -> float:
        self._failures += 1
        return random.uniform(0, min(FIRST_PAUSE * 2 ** min(self._failures, 20), self._longest))

    async def failed(self, error: ConnectionFailed) -> None:
        """Credentials that have never worked are an error. Anything else is waited out."""
        self._hang_ups = self._hang_ups + 1 if isinstance(error, Unanswered) else 0
        if not self._has_connected:
            if isinstance(error, NotLetIn):
                raise InputError(f"{self._broker} {error}")
            if self._hang_ups >= _HANG_UPS:
                raise InputError(
                    f"{self._broker} hangs up straight after the TLS handshake, so it does not accept this "
                    f"client's certificate, credentials or client id: check --access ({error})"
                )
        if self._failures == 0 and not self._quiet:
            log.warning("No connection to %s (%s). Trying again.", self._broker, error)
        await asyncio.sleep(self.next_pause())
