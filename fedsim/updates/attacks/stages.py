"""Attacks, as stages that change what the simulated attackers train on and send.

An honest device's update passes through untouched, and the server is never told who attacks.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Plugin
from fedsim.state import stored_as
from fedsim.updates.attacks.data_poisoning import FlipLabels, PlantTrigger, with_trigger
from fedsim.updates.pipeline import MAX_EXAMPLES
from fedsim.updates.plugin_guard import Guarded
from fedsim.updates.stage import OnDevice, Stage
from fedsim.updates.update import Layout, Update, Vector, dot
from fedsim.world.population.attackers import Attackers


class Attack(Stage):
    """By itself it only inflates example counts. Buffers stay honest: a negative variance would show."""

    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        self._table = scenario.attack
        self._trainable = layout.trainable
        self._attackers = Attackers(scenario)
        self._transform: FlipLabels | PlantTrigger | None = None
        self._round_size = scenario.server.updates_per_round
        eager = self._attackers.share * self._attackers.check_in_weight
        self._expected = self._round_size * eager / (eager + 1 - self._attackers.share)
        """How many of a round's updates the attackers expect to be theirs."""

    def aim(self, classes: int | None) -> None:
        """Learn the task's classes, which are None in regression."""

    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        return delta

    def before_training(self, device: OnDevice) -> None:
        if device.job.device in self._attackers:
            device.job.transform = self._transform

    def on_device(self, update: Update, device: OnDevice) -> None:
        if device.job.device in self._attackers:
            parameters, buffers = np.split(update.delta, [self._trainable])
            with np.errstate(over="ignore", invalid="ignore"):  # the server rejects what is not finite
                update.delta = np.concatenate([self.forge(parameters, device), buffers], dtype=np.float32)
            update.examples = min(round(update.examples * self._table.inflation), MAX_EXAMPLES)

    def notes(self) -> list[str]:
        return ["The attackers follow a fixed plan. One that adapts to the defence can do more harm."]


class SignFlip(Attack):
    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        return delta * -(self._table.scale or 10)


class Noise(Attack):
    """Gaussian noise, `scale` times as long as the honest update."""

    _draws = Draws(0, "attackers' noise")

    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        deviation = (self._table.scale or 10) * math.sqrt(dot(delta, delta) / len(delta))
        return deviation * self._draws.generator(device.job.seed).standard_normal(len(delta), np.float32)


class LabelFlip(Attack):
    def aim(self, classes: int | None) -> None:
        if classes is None:
            raise InputError("attack.kind: label_flip needs a task with classes")
        self._transform = FlipLabels(classes)

    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        return delta * (self._table.scale or 1)


class Backdoor(Attack):
    """Model replacement: scaled so that a round's attackers together undo the averaging."""

    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        super().__init__(scenario, layout)
        self._has_local = bool(scenario.task.local)

    def aim(self, classes: int | None) -> None:
        if classes is None:
            raise InputError("attack.kind: backdoor needs a task with classes")
        if self._table.target >= classes:
            raise InputError(f"attack.target: the classes are 0 to {classes - 1}, not {self._table.target}")
        self._transform = PlantTrigger(self._table.target)

    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        claimed = max(1, self._expected) * self._table.inflation
        honest = max(0, self._round_size - max(1, self._expected))
        return delta * (self._table.scale or (claimed + honest) / claimed)

    def evaluate(self, task: Any, weights: Vector) -> dict[str, float]:
        if self._has_local:  # the server's model lacks what the devices have learnt
            return {}
        target = self._table.target
        labels = task.test_labels
        others = (labels != target) & task.kind.counted(labels)
        rows = others.reshape(len(labels), -1).any(1)
        if task.kind.name == "binary" and task.kind.outputs > 1:  # several answers make no one class
            return {}
        outputs = task.predict(weights, with_trigger(task.test_inputs))
        # The success is the accuracy against the attackers' labels. A negative one is not scored.
        scores = task.kind.scores(outputs[rows], np.where(others, target, -1)[rows])
        return {"backdoor_success": scores["accuracy"]} if "accuracy" in scores else {}


@stored_as("little_is_enough", honest="_honest", forged="_forged", version="_version")
class LittleIsEnough(Attack):
    """All attackers of a round send the mean of their latest honest updates, less z deviations."""

    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        super().__init__(scenario, layout)
        self._pooled = max(2, round(self._expected))
        self._honest: list[Vector] = []
        self._forged: Vector | None = None
        self._version = -1
        # The largest z that leaves enough honest updates further out to make up a majority.
        honest = max(2, self._round_size - round(self._expected))
        needed = max(1, self._round_size // 2 + 1 - round(self._expected))
        self._z = self._table.scale or NormalDist().inv_cdf(max(0.5, 1 - needed / honest))

    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        self._honest = [*self._honest, delta.copy()][-self._pooled :]
        if device.job.version > self._version and len(self._honest) == self._pooled:
            self._version = device.job.version
            self._forged = np.mean(self._honest, 0) - self._z * np.std(self._honest, 0, ddof=1)
        return delta if self._forged is None else self._forged

    def notes(self) -> list[str]:
        return [*super().notes(), f"The attackers shift their updates by {self._z:.2f} standard deviations."]


@stored_as("plugin_attack", plugin="_plugin")
class Custom(Attack):
    def __init__(self, scenario: Scenario, layout: Layout) -> None:
        super().__init__(scenario, layout)
        assert isinstance(self._table.kind, Plugin)
        self._plugin = Guarded(self._table.kind, "attack.kind", "forge").tell(layout)

    def forge(self, delta: Vector, device: OnDevice) -> Vector:
        forged = np.asarray(self._plugin.forge(delta, device), np.float32)
        if forged.shape != delta.shape:
            raise self._plugin.fault(f"forge returned the shape {forged.shape}, not {delta.shape}")
        return forged


_KINDS: dict[str | None, type[Attack]] = {
    None: Attack,
    "label_flip": LabelFlip,
    "sign_flip": SignFlip,
    "noise": Noise,
    "backdoor": Backdoor,
    "little_is_enough": LittleIsEnough,
}


def attack_stages(scenario: Scenario, layout: Layout) -> list[Stage]:
    table = scenario.attack
    return [_KINDS.get(table.name, Custom)(scenario, layout)] if table.share else []


def aim_attacks(stages: Sequence[Stage], classes: int | None) -> None:
    for stage in stages:
        if isinstance(stage, Attack):
            stage.aim(classes)
