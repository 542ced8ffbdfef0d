"""`fedsim serve`: the round loop on the wall clock.

No envelope leaves, and no row is written, before the state that it tells of is safe on disk.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import pyarrow as pa

from fedsim.clock import DAY, NEVER, SECOND
from fedsim.errors import FedsimError, InputError
from fedsim.protocol.coordinator import ClosedRound
from fedsim.protocol.messages import Envelope, Refuse
from fedsim.protocol.roles import body_limit, build_coordinator, longest_body
from fedsim.results.attempt_log import TEXTS
from fedsim.results.callbacks import Callback, Round
from fedsim.results.folder import write_atomically
from fedsim.results.recorder import Recorder
from fedsim.results.saved_run import Run
from fedsim.results.trackers import build_trackers
from fedsim.runtime.deploy import observed_profile
from fedsim.runtime.deploy.journal import Journal
from fedsim.runtime.deploy.metrics import ServerMetrics, serving
from fedsim.runtime.deploy.model_store import ModelStore
from fedsim.runtime.deploy.notices import Notices, deployment_notes
from fedsim.runtime.deploy.observed_attempts import ObservedAttempts
from fedsim.runtime.deploy.server_connection import ServerConnection
from fedsim.runtime.deploy.server_session import ServerSession
from fedsim.runtime.execute import run_until_interrupted
from fedsim.runtime.finish import ReportWriter, finish_run
from fedsim.runtime.mqtt.access import Access, log
from fedsim.runtime.mqtt.brokers import OWN_BROKERS, running_broker
from fedsim.runtime.recording import conclude, record_rounds
from fedsim.runtime.round_loop import Closing, RoundLoop, planned_pauses
from fedsim.runtime.setup import Setup
from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as
from fedsim.world.network.tcp import header_bytes

ROWS_AT_ONCE = 500
LONGEST_WAIT = 0.25
LONGEST_FAREWELL = 10.0


class RoundLog(Callback):
    def on_round(self, round: Round) -> None:
        scores = [
            f", {name} {round.metrics[name]:.3f}" for name in ("accuracy", "epsilon") if name in round.metrics
        ]
        log.info("Round %d: %d updates%s.", round.round, round.updates, "".join(scores))


@stored_as("server", journal="_journal", epoch="_epoch", session="_server_session", progress="round_tracker")
class Server(RoundLoop):
    attempt_tracker: ObservedAttempts

    def __init__(self, setup: Setup, folder: Path, access: Access, callbacks: Sequence[Callback]) -> None:
        scenario = setup.scenario
        self._scenario = scenario
        coordinator = build_coordinator(scenario, setup.pipeline_spec, setup.initial_weights, deployed=True)
        super().__init__(setup, coordinator)
        self._server_session = ServerSession(scenario, coordinator, body_limit(scenario, setup.pipeline_spec))
        self.attempt_tracker = self._server_session.attempt_tracker
        seen = copy(setup.population)
        seen.describe = self._describe  # type: ignore[method-assign]
        self.recorder = Recorder(folder, scenario, seen, callbacks)
        self._journal = Journal(folder, scenario, self._server_session, self)
        self._mqtt = ServerConnection(access, scenario, self._now)
        self._store: ModelStore | None = None
        self._notices = Notices(self._server_session)
        self.metrics = ServerMetrics(self._server_session, self._mqtt, self._now)
        self._epoch = time.time_ns()
        self._zero = time.monotonic_ns()
        self._connections = 0
        self._inbox: deque[tuple[str, bytes, int]] = deque()

    def _now(self) -> int:
        """Since the run first started, with the time for which the server was down."""
        return time.monotonic_ns() - self._zero

    def _describe(self, attempts: dict[str, Any]) -> dict[str, Any]:
        """The simulation's columns, but only the tier is known."""
        tiers = np.array(list(map(self.attempt_tracker.tiers.pop, attempts["attempt"].tolist())), object)
        like = self.setup.population.describe({name: column[:0] for name, column in attempts.items()})
        up, down = header_bytes(attempts["bytes_up"], attempts["bytes_down"], attempts["messages"])
        blank = {
            name: np.full(len(tiers), {"f": np.nan, "O": None}.get(column.dtype.kind, 0), column.dtype)
            if isinstance(column, np.ndarray)
            else pa.nulls(len(tiers), pa.string() if name in TEXTS else column.type)
            for name, column in like.items()
        }
        return blank | {"tier": tiers, "header_bytes_up": up, "header_bytes_down": down}

    def _write_rows(self) -> None:
        rows = self.attempt_tracker.rows
        self.attempt_tracker.rows = rows[:0]
        self.recorder.attempts.add(rows)
        self.recorder.flush()

    def _recover(self) -> bool:
        if found := self._journal.recover():
            self._zero = time.monotonic_ns() - max(time.time_ns() - self._epoch, self._server_session.now)
        return found

    async def results_so_far(self) -> dict[str, Any]:
        """In a copy of a live run's folder: end the run there, as it stands, and return its summary."""
        self._recover()
        self.recorder.open()
        self.status = "running"
        now = self._server_session.now
        self._server_session.stop()
        return await self._conclude(max(now, self.round_tracker.last_ended))

    async def _test(self) -> None:
        """Before anything is written, so that the same command can be given again."""
        deployment = self._scenario.deployment
        if deployment.store:
            self._store = await asyncio.to_thread(ModelStore, deployment.store)
        size = min(deployment.frame_size, longest_body(self._scenario, self.setup.pipeline_spec))
        testing = asyncio.create_task(self._mqtt.test(size))
        while not (testing.done() or self._interrupt.is_set()):
            await asyncio.wait([testing], timeout=LONGEST_WAIT)
        if not testing.cancel():
            testing.result()

    async def run(self, resume: bool, interrupt: Event) -> dict[str, Any]:
        self._interrupt = interrupt
        server_session = self._server_session
        if resume and self._recover():
            log.info(
                "Resumed after round %d, with %d attempts in flight.",
                self.round_tracker.rounds,
                len(server_session.attempts),
            )
        elif (self.recorder.folder / "rounds.csv").exists() and self._has_rounds():
            raise InputError(f"{self.recorder.folder} has rounds but no checkpoint: it cannot be resumed")
        await self._test()
        self.recorder.open()
        server_session.needs_checkpoint = True
        self._started = self._now()
        server_session.last_check_in = self._started
        self.metrics.opened = self._started
        self._connection = asyncio.create_task(self._mqtt.stay_connected())
        try:
            status = await record_rounds(self, self.recorder, self._checkpoint)
            await asyncio.to_thread(self._journal.checkpoint)
            self._journal.close()
            by_a_round = status == "finished" and self.round_tracker.status() is not None
            now = server_session.now if by_a_round else self._now()
            # Frames that came in behind the last update are still waiting for an answer.
            tokens = list({*server_session.stop(), *(token for token, _, _ in self._inbox)})
            summary = await self._conclude(max(now, self.round_tracker.last_ended))
            if status != "interrupted":  # those of an interrupted run wait for it to be resumed
                await self._say_farewell(tokens)
            await self._mqtt.drain(LONGEST_FAREWELL)
        finally:
            self._connection.cancel()
            await asyncio.wait([self._connection])
        return summary

    def _has_rounds(self) -> bool:
        """Starting such a run afresh would forget the privacy that it has spent."""
        return (self.recorder.folder / "rounds.csv").read_bytes().count(b"\n") > 1

    async def _until_round_closes(self) -> str | None:
        server_session = self._server_session
        mqtt = self._mqtt
        inbox = self._inbox
        patience = (self.setup.population.availability.period or DAY) + planned_pauses(self.setup)
        while True:
            if self._connection.done():
                self._connection.result()
            if self._interrupt.is_set():
                return "interrupted"
            if self._now() >= (self._scenario.stop.virtual_time or NEVER):
                return "finished"
            if self._now() > max(self.round_tracker.last_ended, self._started) + patience:
                return "starved"
            self._notices.log_news(self._now())
            if not inbox:
                wait = (server_session.next_deadline() - self._now()) / SECOND
                inbox += await mqtt.collect(min(max(wait, 0), LONGEST_WAIT))
            if not mqtt.connected or self._connections != mqtt.connections:
                self._connections = mqtt.connections
                server_session.forgive_silence(self._now())
            await asyncio.to_thread(self._work, inbox, inbox[-1][2] if inbox else self._now())
            if server_session.closed:
                return None
            await self._commit()

    def _work(self, inbox: deque[tuple[str, bytes, int]], until: int) -> None:
        """Beside the event loop, which must keep answering the broker. Stops when a round closes."""
        server_session = self._server_session
        while not server_session.closed:
            now = inbox[0][2] if inbox else until
            if server_session.next_deadline() <= now:
                server_session.tick(now)
            elif inbox:
                server_session.receive(*inbox.popleft())
            else:
                return

    async def _add(self, closed: ClosedRound) -> None:
        """A round ends once its version has really been made and evaluated."""
        await super()._add(closed)
        closed.ended = max(closed.ended, self._now())
        if closed.committed:
            self.round_tracker.last_ended = closed.ended
        self.metrics.round_closed(closed)

    def _take_closings(self) -> list[Closing]:
        closings = self._server_session.closed
        self._server_session.closed = []
        return closings

    async def _commit(self) -> None:
        """Make what has happened durable, and only then tell the devices."""
        server_session = self._server_session
        if len(self.attempt_tracker.rows) >= ROWS_AT_ONCE:
            await asyncio.to_thread(self._write_rows)
        if self._store and server_session.models.unwritten:
            await asyncio.to_thread(self._store.write, server_session.models)
        if server_session.steps or server_session.outbox or server_session.needs_checkpoint:
            self._mqtt.post(await asyncio.to_thread(self._journal.commit))

    async def _checkpoint(self, round_closed: bool) -> None:
        """Nothing about a round leaves the process, not even its accuracy, before its checkpoint."""
        await self._commit()
        self.metrics.rounds = self.round_tracker.rounds
        self.metrics.latest = self.round_tracker.metrics | self.round_tracker.scores

    async def _say_farewell(self, tokens: list[str]) -> None:
        """Tell the devices in flight, and those that check in soon, that the run is over."""
        ends = time.monotonic() + min(
            1 + 8 * self._scenario.population.check_in_interval / SECOND, LONGEST_FAREWELL
        )
        while True:
            self._mqtt.post([Envelope(token, Refuse(0.0, True)) for token in tokens])
            if (left := ends - time.monotonic()) <= 0:
                return
            tokens = list({token for token, _, _ in await self._mqtt.collect(left)})

    async def _conclude(self, now: int) -> dict[str, Any]:
        self._write_rows()
        setup = self.setup
        if profile := self.attempt_tracker.profile.as_toml(
            setup.population.profile, setup.workload.flops_per_example, setup.work_by_tier()
        ):
            write_atomically(self.recorder.folder / observed_profile.NAME, profile.encode())
        summary = await conclude(self, self.recorder, now, self.attempt_tracker.summary())
        summary["notes"] = [
            *deployment_notes(self._server_session),
            *self.setup.server_notes(),
        ]
        refused = dict(+self._server_session.limiter.refused)
        return summary | {"deployed": True, "training_path": None, "refused_messages": refused}


def _refuse_simulated(scenario: Scenario) -> None:
    simulated = {
        "regions": scenario.regions.count,
        "outages": scenario.outages,
        "server.selector = oracle": scenario.server.is_oracle,
    }
    for key, value in simulated.items():
        if value:
            raise InputError(f"{key}: exists only in simulation, so leave it out of a deployment")


def serve(
    setup: Setup,
    folder: Path,
    access: Access,
    resume: bool = False,
    metrics_port: int = 0,
    callbacks: Sequence[Callback] = (),
    report: ReportWriter | None = None,
    metrics_address: str = "127.0.0.1",
) -> Run:
    """`setup` must be a deployed one. A broker named `embedded` or `mosquitto` is started on loopback."""
    if access.url == "memory":
        raise InputError("run.broker: `memory` cannot reach other processes; give a URL, or --access")
    _refuse_simulated(setup.scenario)
    try:
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
            own_broker = access.url if access.url in OWN_BROKERS else ""
            access = replace(
                access, url=stack.enter_context(running_broker(access.url)), own_broker=own_broker
            )
            server = Server(setup, folder, access, [*callbacks, *build_trackers(setup.scenario)])
            metrics = stack.enter_context(serving(server.metrics, metrics_address, metrics_port))
            name = setup.scenario.deployment.name
            log.info("Serving the run %r through %s\nMetrics: %s", name, access.shown, metrics)
            summary = run_until_interrupted(lambda interrupt: server.run(resume, interrupt))
            return finish_run(setup, server.recorder, summary, report)
    except OSError as error:
        raise FedsimError(f"{error.filename or folder}: {error.strerror or error}") from error
