"""The coordinator and the device that a scenario asks for, in simulation and in deployment alike."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from fedsim.protocol.coordinator import Coordinator
from fedsim.protocol.device import Device
from fedsim.protocol.modes import Buffered, Synchronous
from fedsim.protocol.regions import Regional
from fedsim.protocol.secagg.plan import plan_secure
from fedsim.protocol.selection import build_selector
from fedsim.scenario.scenario import Scenario
from fedsim.updates.assembly import build_server_half
from fedsim.updates.pipeline import PipelineSpec
from fedsim.updates.update import Vector


@dataclass(frozen=True)
class DeviceRole:
    new_device: Callable[[str], Device]
    """Makes the state machine of one attempt from its token."""
    reads_update: bool = False
    """Whether `Device.trained` needs the real body, not just its length."""


def build_coordinator(
    scenario: Scenario, spec: PipelineSpec, weights: Vector | None, deployed: bool = False
) -> Coordinator:
    pipeline = build_server_half(scenario, spec, weights)
    parts = (scenario, pipeline, build_selector(scenario, lambda: pipeline.version + 1))
    if scenario.secure_aggregation.enabled:
        from fedsim.protocol.secagg.rounds import SecureSynchronous

        return SecureSynchronous(*parts, plan_secure(scenario, spec, deployed), deployed)
    if scenario.server.mode != "sync":
        return Buffered(*parts)
    return Regional(*parts) if scenario.regions.count else Synchronous(*parts)


def build_device_role(scenario: Scenario, spec: PipelineSpec, deployed: bool = False) -> DeviceRole:
    if not scenario.secure_aggregation.enabled:
        return DeviceRole(Device)
    # Only here, since the cryptography takes an eighth of a light client's memory.
    from fedsim.protocol.secagg.device import SecureDevice
    from fedsim.protocol.secagg.masks import Keyring

    plan = plan_secure(scenario, spec, deployed)

    def new_device(token: str) -> Device:
        root = secrets.token_bytes(32) if deployed else sha256(f"{scenario.seed}/{token}".encode()).digest()
        return SecureDevice(token, plan=plan, keyring=Keyring(root))

    return DeviceRole(new_device, reads_update=True)


def longest_update(scenario: Scenario, spec: PipelineSpec) -> int:
    masked = plan_secure(scenario, spec, False).longest_body if scenario.secure_aggregation.enabled else 0
    return max(len(spec.blank_update), masked)


def longest_body(scenario: Scenario, spec: PipelineSpec) -> int:
    """Of a model or an update, as far as a codec's size is known beforehand."""
    return max(len(spec.blank_model), longest_update(scenario, spec))


def body_limit(scenario: Scenario, spec: PipelineSpec) -> int:
    """No honest envelope has a longer body."""
    return 2 * max(longest_body(scenario, spec), 4 * spec.layout.size) + 4096
