"""Scores the final model on a sample of devices, to show whom it serves badly.

Every device counts the same, and each tier by its share of the population, however it was sampled. A
score comes with the half-width of its 95% interval, or with None.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.draws import Draws
from fedsim.results.intervals import gap_interval, mean_interval, share_interval
from fedsim.updates.update import Vector
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints

if TYPE_CHECKING:
    from fedsim.learning.task import Task

SCORED_DEVICES = 300
SCORED_EXAMPLES = (3000, 15_000)
SCORING_FLOPS = 3e10
LISTED_DEVICES = 20_000
MOST_LABELS = 20

Halves = list[dict[str, float]]
"""The scores on each half of a device's examples. A device with one example has only one."""


def listed_devices(population: Population, seed: int) -> Ints:
    """All of a small population or a uniform sample of a large one, in random order."""
    random = Draws(seed, "report sample").generator()
    return random.choice(population.size, min(population.size, LISTED_DEVICES), replace=False)


def _sample_by_tier(population: Population, seed: int) -> tuple[Ints, np.ndarray]:
    """Devices, as many of a rare tier as of a common one, and the share that each stands for."""
    devices = listed_devices(population, seed)
    tiers = population.tier_of(devices)
    counts = np.bincount(tiers)
    each = len(devices) if len(devices) <= SCORED_DEVICES else -(-SCORED_DEVICES // np.count_nonzero(counts))
    rows = np.concatenate([np.flatnonzero(tiers == tier)[:each] for tier in np.flatnonzero(counts)])
    return devices[rows], (counts / np.clip(counts, 1, each))[tiers[rows]]


def _mean(scores: list[dict[str, float]], weights: np.ndarray) -> dict[str, float]:
    """Every device counts the same, however many examples it has."""
    names = [name for name in ("accuracy", "loss") if name in scores[0]]
    means = {name: float(np.average([each[name] for each in scores], weights=weights)) for name in names}
    return means | {"devices": int(np.count_nonzero(weights))}


def _estimate(scores: list[dict[str, float]], weights: np.ndarray) -> dict[str, Any]:
    """The mean, with the interval that comes from having sampled the devices."""
    means = _mean(scores, weights)
    return means | {
        f"{name}_interval": mean_interval(np.array([each[name] for each in scores]), weights)
        for name in ("accuracy", "loss")
        if name in means
    }


def _worst_tenth(halves: list[Halves], weights: np.ndarray) -> dict[str, Any]:
    """Ranked on half of each device's examples and scored on the rest, so that bad luck is not bias.

    The `gap` is how far it is behind all devices, which are scored on their second halves too.
    """
    if not (split := [row for row, each in enumerate(halves) if len(each) == 2]):
        return {}
    firsts = [halves[row][0] for row in split]
    seconds = [halves[row][1] for row in split]
    weights = weights[split]

    def merits(scores: list[dict[str, float]]) -> np.ndarray:
        return np.array([each.get("accuracy", -each["loss"]) for each in scores])

    order = np.argsort(merits(firsts), kind="stable")
    counted = np.empty(len(split))
    counted[order] = np.diff(np.minimum(np.cumsum(weights[order]), weights.sum() / 10), prepend=0)
    values = merits(seconds)
    gap = float(np.average(values, weights=weights) - np.average(values, weights=counted))
    interval = gap_interval(values, weights, counted)
    return {"worst_tenth": _mean(seconds, counted) | {"gap": gap, "gap_interval": interval}}


def label_name(task: "Task", label: int) -> str:
    names = task.schema.classes
    return str(names[label] if names and label < len(names) else label)


def _by_label(task: "Task", weights: Vector) -> dict[str, dict[str, float]]:
    """On the test set, for the commonest labels."""
    if task.classes is None or task.test_labels.ndim > 1:
        return {}
    stride = -(-len(task.test_labels) // _example_budget(task))
    rows = np.random.default_rng(0).permutation(len(task.test_labels))[::stride]
    labels = task.test_labels[rows]
    names, counts = np.unique(labels[task.kind.counted(labels)], return_counts=True)
    commonest = np.sort(np.argsort(-counts, kind="stable")[:MOST_LABELS])
    parts = [labels == name for name in names[commonest]]
    found = task.scorer.score_parts(weights, task.test_inputs[rows], labels, parts)
    scores = {}
    for row, score in zip(commonest, found, strict=True):
        kept: dict[str, float] = {key: score[key] for key in ("accuracy", "loss") if key in score}
        if "accuracy" in kept:
            kept["accuracy_interval"] = share_interval(kept["accuracy"], counts[row])
        scores[label_name(task, names[row])] = kept
    return scores


def _example_budget(task: "Task") -> int:
    return int(np.clip(SCORING_FLOPS / max(task.flops_per_example, 1), *SCORED_EXAMPLES))


def _score_device(task: "Task", weights: Vector, inputs: Any, labels: Any) -> tuple[dict[str, float], Halves]:
    """On all of these examples, and on each half of them."""
    counted = task.kind.counted(labels).reshape(len(labels), -1).sum(1)
    parts = [rows for rows in np.array_split(np.flatnonzero(counted), 2) if len(rows)]
    scores = [task.score_on(weights, inputs[rows], labels[rows]) for rows in parts]
    if not scores:
        return {"loss": np.nan}, []
    return _mean(scores, np.array([counted[rows].sum() for rows in parts])), scores


def score_groups(task: "Task", weights: Vector, population: Population, seed: int) -> dict[str, Any]:
    """The summary's `groups`. Tiers and time zones are scored on their devices' own examples."""
    devices, shares = _sample_by_tier(population, seed)
    most = max(_example_budget(task) // len(devices), 1)
    random = np.random.default_rng(0)
    scored = []
    scores = []
    halves = []
    for row, device in enumerate(devices.tolist()):
        if count := task.data.count(device):
            inputs, labels = task.data.load(device)
            chosen = random.choice(count, min(count, most), replace=False)
            score, both = _score_device(task, weights, inputs[chosen], labels[chosen])
            if np.isfinite(score["loss"]):
                scored.append(row)
                scores.append(score)
                halves.append(both)
    if not scores:
        return {}
    devices = devices[scored]
    shares = shares[scored]
    tiers = population.tier_of(devices)
    zones = population.time_zone_of(devices)
    return {
        "tier": {
            population.tiers[tier].name: _estimate(scores, shares * (tiers == tier))
            for tier in np.unique(tiers)
        },
        "time_zone": {str(zone): _estimate(scores, shares * (zones == zone)) for zone in np.unique(zones)},
        "label": _by_label(task, weights),
        "device": {"all": _estimate(scores, shares)} | _worst_tenth(halves, shares),
    }
