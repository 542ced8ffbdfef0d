"""Refuses settings of different tables that cannot go together, and says why.

A table checks its own keys. Whatever needs two tables is here, so that no table imports the whole scenario.
Every scenario that `load` returns has passed these checks.
"""

from fedsim.scenario.learning.dataset import Silos
from fedsim.scenario.learning.task import MAX_SILOS
from fedsim.scenario.learning.vertical import Vertical
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.server.aggregator import CappedWeights, Defence, Mean
from fedsim.scenario.server.selector import Oort, PowerOfChoice
from fedsim.scenario.server.server import FedNova, Scaffold
from fedsim.scenario.updates.compression import Entropy, Quantize
from fedsim.scenario.updates.secure_aggregation import MAX_COHORT

_UNMASKABLE = {
    **dict.fromkeys(("top_k", "random_k"), "each device sends other places, so their masks would not cancel"),
    "entropy": "masked bytes look random, and do not shrink",
}
_FREE_IN_VERTICAL = {
    "server": {
        "cohort",
        "min_updates",
        "deadline",
        "compute_per_round",
        "compute_per_update",
        "round_interval",
    },
    "training": {"batch_size", "learning_rate", "compiled"},
    "compression": {"uplink", "downlink"},
    "task": {"dataset", "model", "test_share", "memory", "fresh_augmentation"},
    "evaluation": {"every"},
    **{table: set() for table in ("privacy", "secure_aggregation", "attack", "regions")},
}


def _check_vertical(dataset: Vertical, scenario: Scenario) -> None:
    """A round is one batch, to which every party must contribute."""
    parties = len(dataset.parties) or 1
    server = scenario.server
    if {scenario.population.size, server.cohort, server.min_updates} != {parties}:
        raise ValueError(
            "in vertical training population.size, server.cohort and server.min_updates must all be "
            f"{parties}, the number of parties besides the label holder"
        )
    if scenario.task.model.kind != "mlp":
        raise ValueError("vertical training needs task.model to be an mlp")
    for name, free in _FREE_IN_VERTICAL.items():
        table = getattr(scenario, name)
        for key, field in type(table).model_fields.items():
            if key not in free and getattr(table, key) != field.get_default(call_default_factory=True):
                raise ValueError(f"{name}.{key} cannot go with vertical training, which exchanges no weights")


def _check_task(scenario: Scenario) -> None:
    task = scenario.task
    if isinstance(task.dataset, Vertical):
        _check_vertical(task.dataset, scenario)
    if isinstance(task.dataset, Silos) and not scenario.timing_only:
        if not 2 <= scenario.population.size <= MAX_SILOS:
            raise ValueError(f"population.size must be the number of silos, from 2 to {MAX_SILOS}")
        if task.partition is not None:
            raise ValueError("task.partition cannot go with silos: each has its own data")


def _check_local_training(scenario: Scenario) -> None:
    task = scenario.task
    training = scenario.training
    server = scenario.server
    own = {"training.client": training.client, "task.local": task.local, "task.widths": task.widths}
    if scenario.timing_only and (key := next((key for key, value in own.items() if value), None)):
        raise ValueError(f"{key} needs a model: a timing-only run has only a size")
    if isinstance(server.algorithm, Scaffold | FedNova) and training.optimizer.kind != "sgd":
        raise ValueError(
            f"server.algorithm: {server.algorithm.kind} counts steps of SGD, so use training.optimizer = sgd"
        )
    if scenario.evaluation.personalized and (task.local or task.widths):
        raise ValueError(
            "evaluation.personalized fine-tunes one whole model: it cannot go with task.local or task.widths"
        )
    compression = scenario.compression
    needs_one_shape = {
        "compression": compression.uplink or compression.downlink or compression.sub_model < 1,
        "privacy": scenario.privacy.clip is not None,
        "secure_aggregation": scenario.secure_aggregation.enabled,
        "regions": scenario.regions.count,
        "server.aggregator": not isinstance(server.aggregator, Mean),
        "server.mode = fedasync": server.mode == "fedasync",
        "server.algorithm = scaffold": isinstance(server.algorithm, Scaffold),
    }
    if task.widths and (key := next((key for key, value in needs_one_shape.items() if value), None)):
        raise ValueError(f"task.widths cannot go with {key}, which takes all updates to have the same values")
    if task.local and compression.sub_model < 1:
        raise ValueError("task.local cannot go with compression.sub_model, which needs every layer")


def _check_scaffold(scenario: Scenario) -> None:
    server = scenario.server
    if not scenario.population.addressable or scenario.participation_cap == 1:
        raise ValueError(
            "server.algorithm: scaffold needs devices that return and keep their state; "
            "set population.addressable, and allow more than one participation"
        )
    discards = server.places > server.cohort or server.deadline or server.min_updates > 1
    if server.mode != "sync" or discards:
        raise ValueError(
            "server.algorithm: scaffold's control variates drift apart when updates are stale or "
            "discarded; use sync mode without over_selection, deadline or min_updates"
        )
    if scenario.training.momentum or scenario.training.proximal or scenario.compression.sub_model < 1:
        raise ValueError(
            "server.algorithm: scaffold infers gradients from plain SGD steps on the whole model, "
            "so it cannot go with training.momentum, training.proximal or compression.sub_model"
        )


def _check_server(scenario: Scenario) -> None:
    server = scenario.server
    if isinstance(server.selector, Oort) and not scenario.population.addressable:
        raise ValueError("server.selector: oort remembers devices by name; set population.addressable")
    secure = scenario.secure_aggregation.enabled
    if isinstance(server.selector, Oort | PowerOfChoice):
        hidden = {
            "a timing-only run has none": scenario.timing_only,
            "privacy hides it": scenario.privacy.clip is not None,
            "secure aggregation hides it": secure,
        }
        if reason := next((reason for reason, holds in hidden.items() if holds), None):
            raise ValueError(f"server.selector: {server.selector.kind} chooses by loss, and {reason}")
    if server.weighs_updates and secure:
        raise ValueError(f"{server.weighs_updates} weighs single updates, which secure aggregation hides")
    if isinstance(server.algorithm, Scaffold):
        _check_scaffold(scenario)


def _check_aggregator(scenario: Scenario) -> None:
    server = scenario.server
    aggregator = server.aggregator
    if not isinstance(aggregator, Defence):
        return
    setting = f"server.aggregator = {aggregator.kind}"
    if isinstance(aggregator, CappedWeights) and server.mode != "sync":
        raise ValueError(f"{setting} needs sync: other modes ignore example counts")
    if aggregator.compares and server.updates_per_round < 3:
        raise ValueError(
            f"{setting} compares a round's updates, so it needs 3 or more, not {server.updates_per_round}"
        )
    if server.weighs_updates:
        raise ValueError(f"{setting} would undo the weights that {server.weighs_updates} gives to updates")


def _check_compression(scenario: Scenario) -> None:
    table = scenario.compression
    if table.error_feedback and scenario.participation_cap == 1:
        raise ValueError("compression.error_feedback needs devices that return, but max_participations is 1")
    size = scenario.population.size
    rounds = scenario.stop.rounds
    if table.error_feedback and rounds and size > max(1000, 10 * rounds * scenario.server.places):
        raise ValueError(
            f"compression.error_feedback needs devices that return, but in {rounds:,} rounds "
            f"hardly any of {size:,} would; it is for small or long-lived populations"
        )
    if table.sub_model < 1 and scenario.task.model.kind not in ("mlp", "cnn", "size"):
        raise ValueError(
            "compression.sub_model must know how the layers connect, so task.model must be mlp or cnn"
        )
    for name, chain in (("uplink", table.uplink), ("downlink", table.downlink)):
        if scenario.timing_only and any(isinstance(step, Entropy) and not step.ratio for step in chain):
            raise ValueError(
                f"compression.{name}: entropy coding depends on the data, which a timing-only run lacks; "
                'state its gain, as in { kind = "entropy", ratio = 1.5 }'
            )


def _check_privacy(scenario: Scenario) -> None:
    privacy = scenario.privacy
    if privacy.clip is None:
        return
    server = scenario.server
    cap = scenario.participation_cap
    if scenario.regions.count:
        raise ValueError(
            "privacy cannot go with regions, which pass on sums without checking updates against the clip"
        )
    if scenario.evaluation.on_devices:
        raise ValueError(
            "privacy cannot go with evaluation.on_devices: the clip and the noise do not cover scores"
        )
    if server.weighs_updates:
        raise ValueError(
            f"privacy cannot go with {server.weighs_updates}: it weighs updates after they are clipped, "
            "so one device could count for more than the clip"
        )
    if privacy.min_separation > 1 and server.mode != "sync":
        raise ValueError(
            "privacy.min_separation needs server.mode = sync: "
            "in other modes a device cannot know which round its update joins"
        )
    if privacy.noise == "local":
        if cap is None and privacy.adds_noise:
            raise ValueError(
                "privacy.noise = local needs privacy.max_participations: "
                "every upload spends privacy, whether or not a round uses it"
            )
        return
    if server.aggregator.kind not in ("mean", "fedavg"):
        raise ValueError(
            f"privacy cannot go with server.aggregator = {server.aggregator.kind}: noise is sized for "
            "a sum, and one device can move another rule's result further; use mean, or local noise"
        )
    if server.mode == "fedasync":
        raise ValueError(
            "privacy cannot go with server.mode = fedasync, which mixes in a device's whole model "
            "and not its clipped update; use fedbuff, or local noise"
        )
    unbounded = scenario.stop.rounds is None and (cap is None or privacy.noise == "tree")
    if privacy.noise_multiplier is None and unbounded:
        other = "" if privacy.noise == "tree" else " or privacy.max_participations"
        raise ValueError(f"privacy.epsilon can set the noise only if stop.rounds{other} bounds the run")


def _conflict_with_masks(scenario: Scenario) -> str | None:
    server = scenario.server
    compression = scenario.compression
    if server.mode != "sync":
        return f"server.mode = {server.mode}: masks cancel only in a group that sends together; use sync"
    if not isinstance(server.aggregator, Mean):
        return (
            f"server.aggregator = {server.aggregator.kind}: "
            "that rule looks at single updates, and the server gets only their sum; use mean"
        )
    for step in compression.uplink:
        if not isinstance(step, Quantize):
            reason = _UNMASKABLE.get(step.kind, "only whole numbers on a shared grid can be masked")
            return f"compression.uplink = {step.kind}: {reason}; use quantize"
        if step.bits == 1:
            return (
                "compression.uplink of 1 bit: the shared grid needs a zero and a step each way; use 2 or more"
            )
    if compression.error_feedback:
        return "compression.error_feedback: the grid is chosen after the device has finished its update"
    return None


def _check_secure_aggregation(scenario: Scenario) -> None:
    table = scenario.secure_aggregation
    if not table.enabled:
        if table.cost_only and "enabled" not in table.model_fields_set:
            raise ValueError("secure_aggregation.cost_only needs secure_aggregation.enabled = true")
        return
    if conflict := _conflict_with_masks(scenario):
        raise ValueError(f"secure_aggregation cannot go with {conflict}")
    cohort = scenario.server.cohort
    if not 2 <= cohort <= MAX_COHORT:
        raise ValueError(f"secure_aggregation needs a server.cohort from 2 to {MAX_COHORT:,}, not {cohort:,}")
    least = table.least_devices(cohort)
    if least < 2:
        raise ValueError("secure_aggregation.threshold comes to one device, whose sum is its own update")
    if least > cohort:
        raise ValueError(f"secure_aggregation.threshold ({least}) is more than server.cohort ({cohort})")


def _check_attack(scenario: Scenario) -> None:
    attack = scenario.attack
    if not attack.share:
        return
    if scenario.timing_only and (attack.kind or attack.inflation != 1):
        raise ValueError("attack.kind and attack.inflation need a model: a timing-only run learns nothing")
    if not (scenario.timing_only or attack.kind or attack.inflation != 1 or attack.check_in_weight != 1):
        raise ValueError("attack.share has no effect without attack.kind, inflation or check_in_weight")


def _check_regions(scenario: Scenario) -> None:
    regions = scenario.regions
    for number in (number for outage in scenario.outages for number in outage.regions):
        if regions.count is None:
            raise ValueError("outages.regions needs regions.count")
        if number >= regions.count:
            raise ValueError(
                f"outages.regions: there is no region {number}; they are 0 to {regions.count - 1}"
            )
    if regions.count is None:
        if regions.ingress or regions.egress or regions.backhaul or regions.round_trip:
            raise ValueError("regions.count is needed for the other keys of regions to take effect")
    elif scenario.server.mode != "sync":
        raise ValueError("regions need server.mode = 'sync': their sums are collected when a round closes")
    elif not isinstance(scenario.server.aggregator, Mean):
        raise ValueError("regions pass on sums, so server.aggregator cannot see the single updates it needs")
    elif scenario.secure_aggregation.enabled:
        raise ValueError(
            "regions cannot go with secure_aggregation, whose masks cancel only in the whole sum"
        )


def _check_goal(scenario: Scenario) -> None:
    cohort = scenario.server.cohort
    if scenario.server.mode == "sync" and cohort > scenario.population.size:
        raise ValueError(
            f"server.cohort ({cohort}) is more than population.size ({scenario.population.size})"
        )
    if scenario.timing_only and scenario.stop.accuracy is not None:
        raise ValueError("stop.accuracy needs a real model: a timing-only run has no accuracy")


def check_combinations(scenario: Scenario) -> None:
    """Raises ValueError for the first combination that is unsound."""
    _check_goal(scenario)
    _check_task(scenario)
    _check_local_training(scenario)
    _check_server(scenario)
    _check_aggregator(scenario)
    _check_compression(scenario)
    _check_privacy(scenario)
    _check_secure_aggregation(scenario)
    _check_attack(scenario)
    _check_regions(scenario)
