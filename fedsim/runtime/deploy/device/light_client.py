"""`fedsim.join`: a real device whose training is a function on NumPy arrays.

Nothing that it imports may need more than light/pyproject.toml lists.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.errors import InputError
from fedsim.protocol.terms import for_device
from fedsim.runtime.deploy.device.client import DeviceClient, require_url
from fedsim.runtime.deploy.device.local_work import LocalWork
from fedsim.runtime.deploy.device.state import StoredDeviceState
from fedsim.runtime.deploy.device.traits import traits_of
from fedsim.runtime.learning.update_maker import TrainingUpdateMaker
from fedsim.runtime.loop import run_loop
from fedsim.runtime.mqtt.access import load_access
from fedsim.scenario.learning.training import TrainingTable
from fedsim.scenario.load import ScenarioSource, load_scenario
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.server.server import FedAvg
from fedsim.scenario.updates.compression import Quantize
from fedsim.updates.assembly import build_pipeline_spec
from fedsim.updates.update import Job, Layout, Update, Vector

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Attempt:
    """What the server asks of this attempt."""

    round: int
    learning_rate: float
    """This round's, after the schedule and the warm-up."""
    epochs: int
    batch_size: int
    max_steps: int | None
    """Where `training.steps` or `training.time_budget` ends the epochs early."""
    seed: int
    training: TrainingTable
    """All the scenario's `training` keys, such as `momentum`."""


Train = Callable[[dict[str, np.ndarray], Attempt], float | None]


def _refuse_unsupported(scenario: Scenario) -> None:
    needs_more = {
        "server.algorithm": not isinstance(scenario.server.algorithm, FedAvg),
        "evaluation.on_devices": scenario.evaluation.on_devices,
        "task.widths": scenario.task.widths,
        "task.local": scenario.task.local,
        "attack": scenario.attack.share,
        "task.model.kind = size": scenario.timing_only,
    }
    for key, is_set in needs_more.items():
        if is_set:
            raise InputError(
                f"{key}: cannot go with fedsim.join, whose function only trains: use fedsim device"
            )
    steps = (*scenario.compression.uplink, *scenario.compression.downlink)
    if any(isinstance(step, Quantize) and step.rotate for step in steps) and find_spec("scipy") is None:
        raise InputError("compression: `rotate` needs SciPy on the device: install it, or set rotate = false")


def _layout(shapes: Shapes, buffers: Shapes) -> Layout:
    try:
        tables = [
            {name: tuple(map(operator.index, shape)) for name, shape in each.items()}
            for each in (shapes, buffers)
        ]
    except (TypeError, AttributeError):
        raise InputError('shapes should give a shape for each name, such as {"weight": (10, 64)}') from None
    return Layout(*tables)


def _update(train: Train, layout: Layout, training: TrainingTable, base: Vector, job: Job) -> Update:
    if job.correction is not None or job.mask is not None:
        raise InputError("server.transforms: fedsim.join cannot apply a stage's correction or mask")
    if not job.examples:
        return Update(np.zeros_like(base), 0, math.nan)
    trained = base.copy()
    weights = layout.split(trained)
    epochs = training.epochs_for(job.examples)
    attempt = Attempt(
        job.version + 1, job.learning_rate, epochs, training.batch_size, job.max_steps, job.seed, training
    )
    loss = train(weights, attempt)
    if not (loss is None or (np.ndim(loss) == 0 and np.asarray(loss).dtype.kind in "fiu")):
        raise InputError("train must change the weights that it is given, and return the loss or nothing")
    for name, shape in layout.shapes.items():
        if name not in weights or np.shape(weights[name]) != shape:
            raise InputError(f"train must leave weights[{name!r}] an array of shape {shape}")
        trained[layout.slices[name]] = np.ravel(weights[name])
    trained -= base
    return Update(trained, job.examples, math.nan if loss is None else float(loss))


def _device_scenario(scenario: Scenario) -> Scenario:
    try:
        return for_device(scenario)
    except ImportError:
        raise InputError(
            "privacy: finding the local noise for an epsilon needs dp-accounting: install it, or give "
            "noise_multiplier, which `fedsim check` prints"
        ) from None


def join(
    scenario: ScenarioSource,
    train: Train,
    *,
    shapes: Shapes,
    examples: int | Callable[[], int],
    state: str | Path,
    access: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    buffers: Shapes | None = None,
    tier: str = "device",
    number: int | None = None,
    time_zone: float | None = None,
    eligible: Callable[[], bool] | None = None,
) -> dict[str, int]:
    """Take part in a served run as one real device, until the run is over or the device's cap is reached.

    Args:
        scenario: The server's. The files that it names need not exist here.
        train: Gets the weights by name and the attempt's settings. It changes the weights, and may return the
            mean loss.
        shapes: The shape of each trained tensor, in the order of the server's model. The names are yours.
        examples: How many examples the device has, or a function that says so at each attempt.
        state: The file in which the device counts its attempts and keeps its memory.
        access: The file with the broker and the credentials. Default: the scenario's `run.broker`.
        overrides: Values by dotted key, as for `fedsim.run`.
        buffers: The shapes of tensors that travel but are not trained, by the server's names for them.
        tier: The kind of device.
        number: The device's name in an addressable population.
        time_zone: Hours east of UTC, where the scenario needs them. Default: the system's standard time.
        eligible: Says whether the device may train now, such as while it charges.

    Returns:
        How many check-ins ended in each way, such as `accepted` and `refused`.

    Raises:
        InputError: An argument is at fault, or the server or the broker turns the device away.
    """
    loaded = load_scenario(scenario, overrides, stored=True)
    _refuse_unsupported(loaded)
    if loaded.population.addressable and number is None:
        raise InputError("give number: it names this device")
    layout = _layout(shapes, buffers or {})
    broker = load_access(None if access is None else Path(access), loaded)
    require_url(broker)

    def count(_device: int) -> int:
        value = examples() if callable(examples) else examples
        if not isinstance(value, int | np.integer) or value < 0:
            raise InputError(f"examples should be the number of the device's examples, not {value!r:.40}")
        return int(value)

    def make_maker(settings: Scenario) -> TrainingUpdateMaker:
        def train_all(base: Vector, jobs: Sequence[Job]) -> list[Update]:
            return [_update(train, layout, settings.training, base, job) for job in jobs]

        return TrainingUpdateMaker(
            settings, build_pipeline_spec(settings, layout, deployed=True), count, train_all
        )

    count(0)
    work = LocalWork(loaded, make_maker(_device_scenario(loaded)), make_maker, number or 0, tier)
    with StoredDeviceState(loaded, Path(state)) as stored:
        client = DeviceClient(work, broker, stored, traits_of(loaded, tier, time_zone), eligible)
        run_loop(client.run(tests_broker=True))
    return dict(client.endings)
