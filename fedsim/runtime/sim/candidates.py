"""Tells the engine about the scenario, and about each device that may check in.

All of it is a function of the seed and the device, and is computed for many devices at once.
"""

from functools import cache

import numpy as np

from fedsim.clock import NEVER
from fedsim.draws import Draws
from fedsim.learning.training.batches import work
from fedsim.protocol.messages import Admit, CheckIn, Envelope, Model, Receipt, Verdict
from fedsim.protocol.wire import FRAME_BODY, PUBACK, RUN_NAME_LENGTH, MqttByteCounter, frame_count
from fedsim.runtime.device_costs import device_costs
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.engine import arrays as layout
from fedsim.runtime.sim.engine.arrays import DOWN, NONE, UP, Array
from fedsim.runtime.sim.engine.engine import Engine, filled, shared_links
from fedsim.runtime.sim.shared_links import SharedLinks
from fedsim.runtime.sim.training import Training
from fedsim.updates.pipeline import Blank
from fedsim.world.budgets import COSTS
from fedsim.world.energy import POWERS
from fedsim.world.network import tcp
from fedsim.world.network.device_links import DeviceLinks
from fedsim.world.network.handshake import cdn_handshake, handshake
from fedsim.world.population.arrivals import Block
from fedsim.world.population.population import Traits
from fedsim.world.traces.intervals import Ints

_DIRECTIONS = {DOWN: "downlink", UP: "uplink"}
_POWERS_OF_TEN = 10 ** np.arange(1, 18)


def _signed(draws: Draws) -> int:
    return int(np.uint64(draws.integer()).view(np.int64))


class Candidates:
    def __init__(self, setup: Setup, training: Training, shared: SharedLinks) -> None:
        self._setup = setup
        self._training = training
        self._shared = shared
        self._byte_counter = MqttByteCounter(RUN_NAME_LENGTH)
        self._links = [DeviceLinks(setup.scenario, setup.population, key) for key in _DIRECTIONS.values()]
        self._limits = setup.population.limits.copy()
        self._limits["applies"] *= not setup.scenario.server.is_oracle
        self._addressable = setup.scenario.population.addressable
        self.told = setup.population.groups()
        """By group: all that a device tells the server about itself."""
        self._check_in_bytes = cache(self._count_check_in)

    def new_engine(self, longest_wait: int, pauses: bool) -> Engine:
        """`longest_wait` is how long the server may take to answer a check-in."""
        return Engine(
            constants=self._constants(longest_wait, pauses),
            links=shared_links(self._shared.capacities()),
            tiers=self._tiers(),
            limits=self._limits,
            powers=np.nan_to_num(self._setup.population.powers.view(float)).view(POWERS),
            **self._traces(),
        )

    def _constants(self, longest_wait: int, pauses: bool) -> Array:
        scenario = self._setup.scenario
        training = self._training
        connection = handshake(scenario.network)
        session_up, session_down = self._byte_counter.session
        whole = len(self._setup.pipeline_spec.blank_model)
        receipt, _ = self._byte_counter.down(Envelope("", Receipt(Verdict.ACCEPTED)))
        cdn = cdn_handshake(scenario.network) if scenario.network.cdn else None
        return filled(
            1,
            layout.CONSTANTS,
            keep_alive=scenario.network.keep_alive,
            rest=min(scenario.population.rest, NEVER - 1),
            cap=min(scenario.participation_cap or NEVER, NEVER),
            once_per_window=scenario.server.mode == "sync",
            pauses=pauses,
            longest_wait=longest_wait,
            hands_over=(training.decides_duration, not training.is_lazy),
            frame_body=FRAME_BODY if scenario.network.interrupted == "resume" else 0,
            connect_up=session_up + connection.bytes_up,
            connect_down=session_down + connection.bytes_down,
            connect_round_trips=connection.round_trips,
            record_bytes=connection.record_bytes,
            is_tcp=scenario.network.transport == "tcp",
            congestion_control=tcp.CONTROLS.index(scenario.network.congestion_control),
            cdn_link=self._shared.cdn_link,
            fetch_down=cdn.bytes_down if cdn else PUBACK,
            fetch_messages=0 if cdn else 1,
            fetch_round_trips=0.5 + (cdn.round_trips if cdn else 0),
            dropout_key=_signed(training.device_model.dropouts),
            base_sizes=self._download_sizes(whole + self._setup.workload.base_bytes)
            - self._download_sizes(whole),
            receipt_sizes=np.add([receipt, PUBACK], connection.record_bytes),
            speedup=[link.speedup for link in self._links],
            break_key=[_signed(link.breaks) for link in self._links],
            loss_key=[_signed(link.losses) for link in self._links],
            rate_key=[_signed(link.rates) for link in self._links],
        )

    def _download_sizes(self, length: int) -> Array:
        """The bytes of the packets, the bytes of the body, and the number of messages."""
        if self._shared.cdn_link:
            return np.array([length, length, 0])
        size, _ = self._byte_counter.down(Envelope("", Model(0), Blank(length)))
        return np.array([size, length, frame_count(length)])

    def _tiers(self) -> Array:
        tiers = self._setup.population.tiers
        timeouts = self._setup.population.timeouts
        models, updates = self._training.device_model.body_lengths(np.arange(len(tiers)))
        whole = self._download_sizes(len(self._setup.pipeline_spec.blank_model))
        dropouts = [self._training.device_model.dropout(number) for number in range(len(tiers))]
        return filled(
            len(tiers),
            layout.TIER,
            upload_payload=updates,
            upload_messages=list(map(frame_count, updates)),
            narrower_by=[whole - self._download_sizes(length) for length in models.tolist()],
            dropout_probability=[probability for probability, _ in dropouts],
            dropout_per_second=[per_second for _, per_second in dropouts],
            disconnects=[tier.disconnects or 0 for tier in tiers],
            delivered_share=self._links[UP].delivered_shares,
            loss_stretch=timeouts.stretch,
            loss_delay=timeouts.delay,
            opening_delay=timeouts.opening,
            cell_rate=np.transpose([link.cell_rates for link in self._links]),
            plain=np.transpose([link.is_plain for link in self._links]),
        )

    def _traces(self) -> dict[str, Array]:
        """The downlinks' traces come first."""
        times: list[Array] = []
        totals: list[Array] = []
        ranges = []
        for link in self._links:
            for trace in link.traces:
                parts = (trace.edges, *link.silences(trace))
                ends = sum(map(len, times)) + np.cumsum([0, *map(len, parts)])
                ranges.append(tuple(ends[[0, 1, 1, 2, 2, 3]]))
                times += parts
                totals += (trace.totals, np.zeros(ends[3] - ends[1]))
        return {
            "traces": np.array(ranges, layout.TRACE),
            "trace_times": np.concatenate([np.zeros(0, np.int64), *times]),
            "trace_totals": np.concatenate([np.zeros(0), *totals]),
        }

    def check_in(self, group: int, device: int) -> CheckIn:
        return CheckIn(dict(self.told[group]), -1, str(device) if self._addressable else "")

    def names(self, devices: Ints) -> list[str]:
        return list(map(str, devices.tolist())) if self._addressable else [""] * len(devices)

    def _count_check_in(self, digits: int) -> Ints:
        messages = (self.check_in(group, 10 ** (digits - 1)) for group in range(len(self.told)))
        return np.array([self._byte_counter.up(Envelope("", message))[0] for message in messages])

    def describe(self, block: Block) -> Array:
        devices = block.devices
        if not len(devices):
            return filled(0, layout.CANDIDATE)
        setup = self._setup
        model = self._training.device_model
        traits = setup.population.trait_columns(devices, setup.workload)
        examples = setup.learning.examples_of(devices)
        groups = setup.population.group_of(devices, traits)
        digits = np.searchsorted(_POWERS_OF_TEN, devices, "right") if self._addressable else np.zeros(1, int)
        check_in_bytes = np.array([self._check_in_bytes(count + 1) for count in range(digits.max() + 1)])
        work_done, upload_bytes = self._local_work(traits, examples)
        training_time = model.time_for(traits, work_done)
        candidates = filled(
            len(devices),
            layout.CANDIDATE,
            time=block.times,
            opens=block.opens,
            closes=block.closes,
            stops_at=block.stops_at,
            device=devices,
            tier=traits.tier,
            group=groups,
            region=setup.population.topology.region_of(devices),
            cell=setup.population.topology.cell_of(devices),
            examples=examples,
            check_in_bytes=check_in_bytes[digits, groups],
            upload_bytes=upload_bytes,
            weight=block.weights,
            time_per_example=traits.time_per_example,
            round_trip=traits.round_trip,
            cdn_round_trip=self._cdn_round_trip(traits),
            training_time=training_time,
            attempt_time=model.download_time(traits) + training_time + model.upload_time(traits),
        )
        if self._limits["applies"].any():
            candidates[list(COSTS)] = device_costs(setup, devices, traits)
        first_trace = 0
        for direction, link in enumerate(self._links):
            candidates["rate"][:, direction] = getattr(traits, _DIRECTIONS[direction])
            if not all(link.is_plain):
                routes = link.routes(traits)
                routes["trace"][routes["trace"] != NONE] += first_trace
                for name, column in routes.items():
                    candidates[name][:, direction] = column
            first_trace += len(link.traces)
        return candidates

    def _cdn_round_trip(self, traits: Traits) -> Array | float:
        cdn = self._setup.scenario.network.cdn
        if cdn is None or cdn.round_trip is None:
            return traits.round_trip
        population = self._setup.population
        return population.timeouts.added_to(cdn.round_trip / population.speedup.round_trip, traits.tier)

    def _local_work(self, traits: Traits, examples: Ints) -> tuple[Array, Array]:
        """Each device's work and the size of its upload. Devices that would do the same are planned once."""
        settings = self._setup.scenario.training
        maker = self._training.maker
        speeds = np.asarray(self._training.device_model.time_per_example(traits))
        kinds: Array = examples
        if settings.time_budget is not None:
            affordable = np.minimum(
                settings.time_budget / speeds + 1e-9, settings.epochs_for(examples) * examples
            ).astype(int)
            kinds = examples + 1j * affordable
        kinds = kinds + traits.tier * 2.0**32 * bool(self._setup.pipeline_spec.local.places)
        _, first, kind_of = np.unique(kinds, return_index=True, return_inverse=True)
        works = []
        sizes = []
        _, lengths = self._training.device_model.body_lengths(traits.tier)
        for count, speed, length in zip(
            *(each[first].tolist() for each in (examples, speeds, lengths)), strict=True
        ):
            upload, _ = maker.placeholder(count)
            works.append(work(maker.plan(0, count, Admit(0, 0, 0), 0, speed), settings))
            sizes.append(self._byte_counter.up(Envelope("", upload, Blank(length)))[0])
        return np.array(works)[kind_of], np.array(sizes)[kind_of]
