"""What a check-in that is turned away costs: the device connects, checks in, is refused and disconnects."""

from typing import NamedTuple

import numpy as np

from fedsim.clock import SECOND
from fedsim.protocol.messages import CheckIn, Envelope, Refuse
from fedsim.protocol.wire import PUBACK, RUN_NAME_LENGTH, MqttByteCounter
from fedsim.results.quantities import TIME_UNITS, format_quantity
from fedsim.scenario.scenario import Scenario
from fedsim.world.energy import radio_joules
from fedsim.world.network.handshake import handshake
from fedsim.world.network.tcp import header_bytes
from fedsim.world.population.population import Population, Traits
from fedsim.world.traces.intervals import Ints
from fedsim.world.workload import Workload

_SAMPLE = 2000


class RefusalCosts(NamedTuple):
    """Each has an entry for each device."""

    messages: np.ndarray
    bytes_up: np.ndarray
    bytes_down: np.ndarray
    connection_seconds: np.ndarray
    billed_bytes: np.ndarray
    """Both ways, with the headers of IP and TCP."""
    joules: np.ndarray


def refusal_costs(scenario: Scenario, population: Population, traits: Traits) -> RefusalCosts:
    counter = MqttByteCounter(RUN_NAME_LENGTH)
    opening = handshake(scenario.network)
    by_group = np.array([counter.up(Envelope("", CheckIn(told, -1))) for told in population.groups()])
    asked, acknowledged = by_group[population.group_of(np.asarray(traits.device), traits)].T
    answered, confirmed = counter.down(Envelope("", Refuse(0.0)))
    messages = (acknowledged + confirmed) // PUBACK
    records = messages * opening.record_bytes
    up = counter.session[0] + opening.bytes_up + asked + confirmed + records
    down = counter.session[1] + opening.bytes_down + answered + acknowledged + records
    latency = (opening.round_trips + 1) * traits.round_trip + population.timeouts.opening[traits.tier]
    seconds = latency / SECOND + up / traits.uplink + down / traits.downlink
    headers = header_bytes(up, down, messages)
    sending = np.minimum((up + headers[0]) / traits.uplink, seconds)
    joules = radio_joules(population.powers[traits.tier], seconds, sending, seconds - sending, 0)
    return RefusalCosts(messages, up, down, seconds, up + down + sum(headers), joules)


def check_in_rates(
    scenario: Scenario, population: Population, workload: Workload, devices: Ints
) -> np.ndarray:
    """Each device's mean check-ins in a nanosecond."""
    weights = population.check_in_weights(devices, workload)
    rates = weights * population.available_share(devices) / population.check_in_interval
    pace = scenario.server.pace
    return rates if pace is None else np.minimum(rates, 1 / (pace * population.size))


def caps_spent_on_check_ins(scenario: Scenario, population: Population, workload: Workload) -> list[str]:
    """A note for each tier whose median device would reach its data cap without making any attempt."""
    if scenario.server.is_oracle or not any(tier.data_cap for tier in population.tiers):
        return []
    devices = np.arange(min(population.size, _SAMPLE))
    traits = population.trait_columns(devices, workload)
    rates = check_in_rates(scenario, population, workload, devices)
    usage = rates * refusal_costs(scenario, population, traits).billed_bytes
    notes = []
    for number in np.unique(traits.tier):
        tier = population.tiers[number]
        median = np.median(usage[traits.tier == number])
        if (cap := tier.data_cap) and median * cap.period > cap.bytes:
            lasts = format_quantity(cap.bytes / median / SECOND, TIME_UNITS)
            period = format_quantity(cap.period / SECOND, TIME_UNITS)
            notes.append(
                f"Check-ins alone use up the data cap of tier {tier.name} in {lasts} of every {period}, and "
                "its devices are silent for the rest. Have them check in less often."
            )
    return notes
