"""Drives the deployed server and devices, without sockets, through the faults that a seed chooses.

The server_session, the journal with its files, the sessions and the state machines are the product's own. The
network, the clock and the kills are the harness's.
"""

import heapq
import math
import shutil
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from itertools import count
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np

from fedsim.clock import HOUR, SECOND
from fedsim.protocol import wire
from fedsim.protocol.messages import (
    CONNECTION_LOST,
    Admit,
    Envelope,
    Gone,
    Location,
    Model,
    Receipt,
    Upload,
    Verdict,
)
from fedsim.protocol.roles import body_limit, build_coordinator, build_device_role
from fedsim.protocol.terms import TERMS, digest_of, terms_of
from fedsim.runtime.deploy import frame_limiter
from fedsim.runtime.deploy.device.session import DeviceSession
from fedsim.runtime.deploy.device.state import DeviceState
from fedsim.runtime.deploy.journal import Journal
from fedsim.runtime.deploy.server_session import ServerSession, alias_of
from fedsim.scenario.load import load_scenario
from fedsim.state import stored_as
from fedsim.state.parts import capture, restore
from fedsim.updates.assembly import build_pipeline_spec
from fedsim.updates.pipeline import DeviceHalf
from fedsim.updates.stage import OnDevice
from fedsim.updates.update import InvalidUpdate, Job, Layout, Update

ROUNDS = 3
DEVICES = 7
SIZE = 100
FRAME_BODY = 64
LAYOUT = Layout({"w": (SIZE,)})
PRIVATE = {"privacy": {"clip": 1, "noise_multiplier": 1, "delta": 1e-5}}
SECURE = {"secure_aggregation": {"enabled": True, "threshold": 2}}
SYNC = {"cohort": 3}
BUFFERED = {"mode": "fedbuff", "concurrency": 4, "buffer": 2}
VARIANTS = {
    "sync": {"server": SYNC},
    "deadline": {"server": SYNC | {"over_selection": 1.3, "deadline": "40 s", "min_updates": 2}},
    "fedbuff": {"server": BUFFERED | {"max_staleness": 1}},
    "fedasync": {"server": {"mode": "fedasync", "concurrency": 3}},
    "gathering": {"server": SYNC | {"selector": {"kind": "uniform", "window": "5 s"}, "pace": "1 s"}},
    "compressed": {"server": SYNC, "compression": {"uplink": "top_k", "error_feedback": True}},
    "private": {"server": SYNC, **PRIVATE},
    "capped": {"server": BUFFERED, "privacy": PRIVATE["privacy"] | {"max_participations": 2}},
    "secure": {"server": SYNC | {"over_selection": 1.3}, **SECURE},
    "secure and private": {"server": SYNC | {"deadline": "2 min"}, **SECURE, **PRIVATE},
    "stored": {"server": SYNC, "deployment": {"store": "unused", "store_url": "https://127.0.0.1"}},
}


class Violation(AssertionError):
    pass


def require(holds, invariant):
    if not holds:
        raise Violation(invariant)


@cache
def scenario_of(variant):
    population = {"size": DEVICES, "check_in_interval": "20 s", "rest": "5 s"}
    deployment = {"longest_attempt": "10 min"} | VARIANTS[variant].get("deployment", {})
    limits = {"network": {"keep_alive": "20 s"}, "deployment": deployment}
    rest = {"population": population, "task": {"dataset": "digits"}, "stop": {"rounds": 100}}
    return load_scenario(VARIANTS[variant] | limits | rest)


@contextmanager
def small_frames():
    """So that a small model takes several frames. The disk's own durability is not under test."""
    wire._cost.cache_clear()
    try:
        with (
            patch.object(wire, "FRAME_BODY", FRAME_BODY),
            patch.object(frame_limiter, "QUEUED_FRAMES", 6),  # so that uploads wait for grants
            patch("os.fsync", lambda file: None),
        ):
            yield
    finally:
        wire._cost.cache_clear()


def publish_bytes(direction, frame):
    remaining = 2 + len(f"fedsim/training/{direction}/") + 20 + 2 + len(frame)
    return 2 + (remaining > 127) + remaining


@stored_as("server", session="server_session")
class ServerProcess:
    progress = None
    recorder = None
    epoch = 0

    def __init__(self, scenario, folder):
        spec = build_pipeline_spec(scenario, LAYOUT, deployed=True)
        coordinator = build_coordinator(scenario, spec, np.zeros(SIZE, np.float32), deployed=True)
        self.server_session = ServerSession(scenario, coordinator, body_limit(scenario, spec))
        self.journal = Journal(folder, scenario, self.server_session, self)
        self.pipeline = coordinator.pipeline
        self.journal.recover()
        self.server_session.needs_checkpoint = True

    def epsilon(self):
        return max((stage.metrics().get("epsilon", 0) for stage in self.pipeline.stages), default=0)


class FlashHistory(DeviceState):
    def __init__(self, scenario, flash):
        super().__init__(scenario)
        self.flash = flash
        if flash:
            restore(self, deepcopy(flash["state"]))

    def save(self):
        self.flash["state"] = deepcopy(capture(self))


class DeviceProcess:
    def __init__(self, world, number):
        self.world = world
        self.number = number
        self.flash = {}
        self.state = FlashHistory(world.scenario, self.flash)
        self.session = None
        self.timer = None
        self.windows = []
        self.done = False
        self.idle()

    def idle(self):
        world = self.world
        self.session = None
        rest = self.state.rest_left(world.now)
        self.done = self.state.used_up
        if not self.done:
            world.after(rest / SECOND + world.random.expovariate(1 / 20), self.check_in)

    def check_in(self):
        world = self.world
        state = self.state
        if world.draining:
            return
        token = f"{next(world.serial):020}"
        machine = world.role.new_device(token)
        world.owners[token] = self
        self.is_current = world.random.random() < world.current_share
        envelope = machine.check_in(
            {"tier": "a"} | ({TERMS: world.digest} if self.is_current else {}), state.last_window
        )
        self.session = DeviceSession(
            world.scenario,
            machine,
            envelope,
            10**5,
            lambda admit, _: state.admitted(admit),
            world.random,
            world.now,
        )
        self.is_cut = False
        self.flush()

    def flush(self):
        session = self.session
        world = self.world
        if session.outbox:
            while session.outbox:
                envelope = session.outbox.popleft()
                if not self.is_cut:
                    world.carry(envelope, world.to_server)
            session.sent(world.now)
        if session.over:
            self.state.ended(world.now)
            self.idle()
        elif self.timer != (timer := (session, session.next_deadline())):
            self.timer = timer
            world.at(timer[1], self.ring, timer)

    def ring(self, timer):
        if timer == self.timer and timer[0] is self.session:
            self.timer = None
            self.session.tick(self.world.now)
            self.flush()

    def receive(self, token, frame):
        world = self.world
        if (session := self.session) and session.machine.token == token and not self.is_cut:
            order = session.receive(frame, world.now)
            if isinstance(order, Location):
                require(
                    order.sha256 in world.store or world.corruption, "a model is stored before it is named"
                )
                model = world.store.get(order.sha256)
                order = session.fetched(order, model, world.now) if model else None
                if order is None:
                    session.abandon()
            if order:
                world.after(world.random.lognormvariate(1.5, 1), self.trained, session, order)
            self.flush()

    def cut(self):
        """Its connection breaks, and the broker publishes its will."""
        world = self.world
        if self.session and not self.is_cut:
            self.is_cut = True
            world.suffered["cuts"] += 1
            self.send_will()
            world.after(world.random.expovariate(1 / 5), self.reconnect, self.session)

    def reconnect(self, session):
        if session is self.session:
            self.is_cut = False
            session.reconnected(self.world.now)
            self.flush()

    def send_will(self, seconds=0):
        will = Envelope(self.session.machine.token, Gone(), CONNECTION_LOST * self.is_current)
        self.world.after(seconds, self.world.carry, will, self.world.to_server)

    def trained(self, session, order):
        world = self.world
        admit = order.admit
        if session is not self.session:
            return
        try:
            job = Job(self.number, next(world.serial), admit.version, 10, 0.1, admit.shared_seed)
            device = OnDevice(job, *world.half.read_model(order.model, admit.version), self.state.memory)
        except InvalidUpdate:
            session.abandon()
            return self.flush()
        delta = np.float32([world.random.uniform(-0.01, 0.01) for _ in range(SIZE)])
        world.deltas[alias_of(session.machine.token)] = delta
        update = Update(delta.copy(), 10, 1.0)
        body = world.half.write_update(update, device)
        self.windows.append(admit.window)
        require(len(self.windows) <= (self.state.cap or math.inf), "a device keeps to its cap")
        if world.scenario.server.mode == "sync" and not world.corruption:
            require(len(set(self.windows)) == len(self.windows), "a device is in a round at most once")
        self.state.save()
        session.trained(Upload(update.examples, update.loss), body, 0.001, world.now)
        self.flush()

    def kill(self):
        world = self.world
        self.state = FlashHistory(self.world.scenario, self.flash)
        world.suffered["device kills"] += 1
        if self.session:
            if world.random.random() < 0.7:
                self.send_will(20)
            self.idle()


class World:
    def __init__(self, seed, folder):
        random = Random(seed)
        self.random = random
        self.variant = list(VARIANTS)[seed % len(VARIANTS)]
        self.folder = folder
        scenario = scenario_of(self.variant)
        self.current_share = random.choice([1, 1, 0.5])  # the others check in as the first release does
        if self.current_share == 1 and random.random() < 0.5:
            deployment = scenario.deployment.model_copy(update={"frame_size": 40})
            scenario = scenario.model_copy(update={"deployment": deployment})
        self.scenario = scenario
        spec = build_pipeline_spec(scenario, LAYOUT, deployed=True)
        self.half = DeviceHalf(spec)
        self.digest = digest_of(terms_of(scenario, spec))
        self.store = {}
        self.located = set()
        self.role = build_device_role(scenario, spec, deployed=True)
        # Each kind of fault is absent from some seeds, so that it does not hide the others.
        self.loss, self.duplication, self.delay, self.corruption, self.kills = (
            random.choice([0, random.uniform(0, most)]) for most in (0.15, 0.3, 0.3, 0.03, 0.04)
        )
        self.now = 0
        self.events = []
        self.serial = count()
        self.broker_up = True
        self.broker_life = 0
        self.draining = False
        self.owners = {}
        self.deltas = {}
        self.tainted = set()
        self.suffered = Counter()
        self.counted = set()
        self.settled = set()
        self.promised = set()
        self.models = {}
        self.meters = defaultdict(lambda: [0, 0])
        self.weights = np.zeros(SIZE, np.float32)
        self.version = 0
        self.epsilon = 0
        self.server = None
        self.timer = None
        self.start_server()
        self.devices = [DeviceProcess(self, number) for number in range(DEVICES)]
        for _ in range(random.choice([0, 1, 3])):
            self.after(random.uniform(0, 150), self.restart_broker)
        for _ in range(random.choice([0, 3, 15])):
            self.after(random.uniform(0, 150), random.choice(self.devices).kill)
        for _ in range(random.choice([0, 10, 60])):
            self.after(random.uniform(0, 150), random.choice(self.devices).cut)

    def at(self, time, action, *arguments):
        heapq.heappush(self.events, (max(time, self.now), next(self.serial), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + int(seconds * SECOND), action, *arguments)

    def happens(self, fault, chance):
        happened = chance > 0 and self.random.random() < chance
        self.suffered[fault] += happened
        return happened

    def carry(self, envelope, deliver):
        random = self.random
        for frame in wire.frames(envelope) if self.broker_up else ():
            for _ in range(1 + self.happens("duplicates", self.duplication)):
                if self.happens("losses", self.loss):
                    continue
                if self.happens("corruptions", self.corruption):
                    place = random.randrange(len(frame))
                    frame = frame[:place] + random.randbytes(random.randrange(3)) + frame[place + 1 :]
                    frame = frame or b"?"
                    self.tainted.add(alias_of(envelope.token))
                seconds = random.expovariate(0.2) if self.happens("delays", self.delay) else 0.05
                self.after(seconds, self.arrive, self.broker_life, deliver, envelope.token, frame)

    def arrive(self, broker_life, deliver, token, frame):
        if broker_life == self.broker_life:
            deliver(token, frame)

    def restart_broker(self):
        self.broker_up = False
        self.broker_life = self.broker_life + 1
        self.suffered["broker restarts"] += 1
        self.after(self.random.uniform(1, 90), self.broker_is_back)

    def broker_is_back(self):
        self.broker_up = True
        if self.server:
            self.server.server_session.forgive_silence(self.now)
        for device in self.devices:
            if device.session:
                device.session.reconnected(self.now)
                device.flush()

    def start_server(self):
        server = ServerProcess(self.scenario, self.folder)
        self.server = server
        require(server.epsilon() >= self.epsilon, "privacy spent never falls")
        require(server.pipeline.version >= self.version, "versions only advance")
        server.server_session.forgive_silence(self.now)
        self.timer = None
        self.settle()

    def to_device(self, token, frame):
        self.owners[token].receive(token, frame)

    def to_server(self, token, frame):
        while self.server and self.server.server_session.next_deadline() <= self.now:
            self.ring(self.timer)
        if self.server:
            server_session = self.server.server_session
            alias = alias_of(token)
            before = dict(server_session.attempts)
            server_session.receive(token, frame, self.now)
            visits = server_session.attempts | before
            if alias in visits:
                self.meters[visits[alias].attempt][0] += publish_bytes("up", frame)
                self.meters[visits[alias].attempt][1] += 4
            self.settle(visits)

    def ring(self, timer):
        if self.server and timer == self.timer:
            server_session = self.server.server_session
            self.timer = None
            if not self.broker_up:
                server_session.forgive_silence(self.now)
            visits = dict(server_session.attempts)
            server_session.tick(self.now)
            self.settle(visits)

    def kill_server(self):
        self.server = None
        self.suffered["server kills"] += 1
        self.after(self.random.uniform(0.1, 30), self.start_server)

    def settle(self, visits=None):
        """A kill may come before the write, in the middle of it, or between it and the envelopes."""
        server = self.server
        server_session = self.server.server_session
        risk = self.kills * (10 if server_session.closed else 1) * (self.suffered["server kills"] < 8)
        kill = self.random.choice(["before", "during", "after"]) if self.random.random() < risk else None
        self.store |= server_session.models.unwritten
        server_session.models.unwritten = {}
        if kill == "during" and server_session.steps and not server_session.needs_checkpoint:
            path = server.journal._path
            before = path.stat().st_size
            server.journal.commit()
            if path.exists():
                path.write_bytes(path.read_bytes()[: self.random.randint(before, path.stat().st_size)])
        if kill in ("before", "during"):
            return self.kill_server()
        closings = server_session.closed
        server_session.closed = []
        envelopes = server.journal.commit()
        for closed, _ in closings:
            self.check_round(closed)
        if kill:
            return self.kill_server()
        for envelope in envelopes:
            self.check_envelope(envelope, (visits or {}).get(alias_of(envelope.token)))
            self.carry(envelope, self.to_device)
        if self.timer != (timer := server_session.next_deadline()):
            self.timer = timer
            self.at(timer, self.ring, timer)

    def check_envelope(self, envelope, visit):
        message = envelope.message
        self.suffered[f"{message.wire_name()} messages"] += message.wire_name() in ("want", "location")
        if isinstance(message, Location) and visit and visit.attempt not in self.located:
            self.located.add(visit.attempt)
            self.meters[visit.attempt][1] += message.length
        for frame in wire.frames(envelope) if visit else ():
            self.meters[visit.attempt][0] += 4
            self.meters[visit.attempt][1] += publish_bytes("down", frame)
        if isinstance(message, Admit):
            require(message.version <= self.version, "a version is durable before it is published")
        elif isinstance(message, Model):
            first = self.models.setdefault(message.version, envelope.body)
            require(first == envelope.body, "a version never changes")
        elif message == Receipt(Verdict.ACCEPTED):
            self.promised.add(alias_of(envelope.token))

    def check_round(self, closed):
        require(not self.settled & set(closed.accepted), "an update counts at most once")
        self.settled |= set(closed.accepted)
        if not closed.committed:
            return
        require(closed.number == self.version + 1, "versions only advance")
        epsilon = closed.metrics.get("epsilon", 0)
        weights = self.server.pipeline.weights
        require(epsilon >= self.epsilon, "privacy spent never falls")
        if self.scenario.server.mode == "sync":
            require(not any(closed.accepted.values()), "a synchronous round takes no late update")
        exact = self.variant in ("sync", "deadline", "fedbuff", "gathering", "secure", "stored")
        # Under masks, a damaged envelope of any member may spoil the sum.
        damaged = self.tainted if self.variant == "secure" else self.tainted & set(closed.accepted)
        if exact and not damaged and np.abs(self.weights).max() < 1:
            scaled = [self.deltas[alias] / math.sqrt(1 + stale) for alias, stale in closed.accepted.items()]
            error = np.abs(weights - self.weights - np.mean(scaled, axis=0)).max()
            require(error < 2e-4, "an update counts at most once")
        self.counted |= set(closed.accepted)
        self.version = closed.number
        self.weights = weights
        self.epsilon = epsilon

    def run_until(self, is_over, patience):
        limit = self.now + patience
        while not (self.server and is_over()):
            require(self.events and self.now < limit, "the run ends")
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)

    def run(self):
        self.run_until(lambda: self.version >= ROUNDS or all(each.done for each in self.devices), 2 * HOUR)
        self.draining = True
        self.run_until(lambda: not self.server.server_session.attempts, HOUR)
        server_session = self.server.server_session
        attempt_tracker = self.server.server_session.attempt_tracker
        require(
            not server_session.coordinator.tickets and len(self.server.pipeline._bodies) <= 1,
            "nothing is left held",
        )
        if not self.scenario.secure_aggregation.enabled:
            kept = self.settled | set(server_session.coordinator._accepted)
            require(self.promised <= kept, "an accepted update is never lost")
        server_session.stop()
        rows = attempt_tracker.rows.view(np.recarray)
        require(
            len({row.attempt for row in rows}) == len(rows) == attempt_tracker.attempts,
            "each attempt has one row",
        )
        require(attempt_tracker.outcomes["aggregated"] == len(self.counted), "an update counts at most once")
        totals = [sum(row.bytes_up for row in rows), sum(row.bytes_down for row in rows)]
        require(totals == [attempt_tracker.bytes_up, attempt_tracker.bytes_down], "bytes balance")
        up, down = wire.MqttByteCounter(len("training")).session
        for row in rows if not self.suffered["server kills"] else ():  # a kill forgets the latest polls
            require([row.bytes_up - up, row.bytes_down - down] == self.meters[row.attempt], "bytes balance")
        return self.suffered + Counter(rounds=self.version, attempts=len(rows))


def run_seeds(seeds):
    """Returns how much the runs went through. Raises Violation, with the seed in a note."""
    total = Counter()
    with small_frames(), tempfile.TemporaryDirectory() as root, np.errstate(all="ignore"):
        for seed in seeds:
            folder = Path(root, "run")
            folder.mkdir()
            try:
                total += World(seed, folder).run()
            except Exception as error:
                error.add_note(f"seed {seed}, {list(VARIANTS)[seed % len(VARIANTS)]}")
                raise
            shutil.rmtree(folder)
    return total
