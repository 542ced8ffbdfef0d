"""What each device expects a check-in and an attempt to cost it, over links that are its alone.

The simulated devices hold these against their batteries and data caps, and the report does so again.
"""

import numpy as np

from fedsim.clock import SECOND
from fedsim.results.analysis.refusals import check_in_rates, refusal_costs
from fedsim.runtime.setup import Setup
from fedsim.runtime.virtual_device import DeviceModel
from fedsim.world.budgets import COSTS
from fedsim.world.energy import radio_joules
from fedsim.world.network.tcp import INITIAL_WINDOW, header_bytes
from fedsim.world.population.population import Traits
from fedsim.world.traces.intervals import Ints

_FRAMING = 1.002
"""At most, for MQTT's frames and TLS's records."""
_OTHER_MESSAGES = 400
"""The bytes of an attempt's other small messages, at most, in each direction."""


def device_costs(setup: Setup, devices: Ints, traits: Traits | None = None) -> np.ndarray:
    """A record of COSTS for each device. Energy that its tier does not give counts as none.

    `traits` are the devices' own, if the caller has drawn them already.
    """
    population = setup.population
    model = DeviceModel(setup)
    traits = traits or population.trait_columns(devices, setup.workload)
    refusal = refusal_costs(setup.scenario, population, traits)
    powers = population.powers[traits.tier]
    bodies = np.array(model.body_lengths(traits.tier)[::-1]) * _FRAMING + _OTHER_MESSAGES
    up, down = bodies / population.delivered_shares[traits.tier] + (refusal.bytes_up, refusal.bytes_down)
    headers = header_bytes(up, down, 6 + (up + down) // 120_000)
    sending = (bodies[0] + headers[0]) / traits.uplink
    flights = np.log2(1 + bodies / INITIAL_WINDOW).sum(axis=0)
    receiving = (bodies[1] + headers[1]) / traits.downlink + (1.5 + flights) * traits.round_trip / SECOND
    receiving += refusal.connection_seconds
    training = model.usual_training_time(traits, setup.learning.examples_of(devices)) / SECOND
    radio = radio_joules(powers, sending + receiving, sending, receiving, training)
    costs = np.zeros(len(devices), [(name, np.float64) for name in COSTS])
    costs["check_in_rate"] = check_in_rates(setup.scenario, population, setup.workload, devices)
    costs["refusal_bytes"] = refusal.billed_bytes
    costs["refusal_joules"] = np.nan_to_num(refusal.joules)
    costs["attempt_bytes"] = up + down + sum(headers)
    costs["attempt_joules"] = np.nan_to_num(radio) + np.nan_to_num(powers["compute"]) * training
    return costs
