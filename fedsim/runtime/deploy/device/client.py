"""`fedsim device`: one device on the wall clock, which makes one attempt after another.

Each attempt has a new token, so that the server cannot tell which attempts came from one device.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.protocol.device import Train
from fedsim.protocol.messages import Admit, Location, Receipt, Refuse
from fedsim.protocol.roles import body_limit, build_device_role, longest_update
from fedsim.protocol.terms import TERMS, Admission, digest_of, explain, for_device, terms_of, with_settings
from fedsim.protocol.wire import new_token
from fedsim.runtime.deploy.device.connection import DeviceConnection, PlayedLink, mqtt_keep_alive
from fedsim.runtime.deploy.device.local_work import LocalWork, Result
from fedsim.runtime.deploy.device.model_download import download
from fedsim.runtime.deploy.device.session import DeviceSession
from fedsim.runtime.deploy.device.state import DeviceState
from fedsim.runtime.learning.update_maker import Memory
from fedsim.runtime.loop import run_loop
from fedsim.runtime.mqtt.access import Access, Backoff, log
from fedsim.runtime.mqtt.connection import ConnectionFailed
from fedsim.runtime.mqtt.self_test import check_device

LONGEST_RETRY_AFTER = 86_400.0
ELIGIBILITY_SECONDS = 10
_now = time.monotonic_ns


def require_url(access: Access) -> None:
    if "://" not in access.url:
        raise InputError("name the server's broker, with --access FILE or --set run.broker=mqtt://HOST:PORT")


class DeviceClient:
    RUN_IS_OVER = "The run is over."
    quiet = False
    played_link = PlayedLink()

    def __init__(
        self,
        work: LocalWork,
        access: Access,
        state: DeviceState,
        traits: dict[str, str],
        eligible: Callable[[], bool] | None = None,
    ) -> None:
        scenario = work.scenario
        self._scenario = scenario
        self._work = work
        self._applied = for_device(scenario)
        self._wanted = self._applied
        """The scenario with the settings of the latest admission."""
        self._access = access
        self._state = state
        self._terms = terms_of(scenario, work.maker.spec)
        self._traits = traits | {TERMS: digest_of(self._terms)}
        self._eligible = eligible
        self._role = build_device_role(scenario, work.maker.spec, deployed=True)
        self._largest_body = body_limit(scenario, work.maker.spec)
        self._keep_alive = scenario.network.keep_alive / SECOND
        self._backoff = Backoff(access, self._keep_alive / 2, self.quiet)
        self._seconds_per_example = 0.0
        self._unconfirmed: Memory | None = None
        """What the memory becomes when this attempt's receipt arrives."""
        self.endings: Counter[str] = Counter()
        self._link: DeviceConnection | None = None

    @property
    def connected(self) -> bool:
        return self._link is not None and self._link.connected

    async def run(self, tests_broker: bool = False) -> str:
        """Make attempts until the run is over or the cap is reached, and say which."""
        state = self._state
        retry_after = 0.0
        if not self.quiet:
            name = self._scenario.deployment.name
            broker = self._access.shown
            log.info("Joining the run %r through %s, after %d attempts.", name, broker, state.attempts)
            for note in self._work.notes:
                log.info("%s", note)
        while not state.used_up:
            await asyncio.sleep(max(state.rest_left(time.time_ns()) / SECOND, retry_after))
            await self._await_turn(by_appointment=retry_after > 0)
            await self._until_eligibility_is(True)
            if tests_broker:
                await self.test_broker()
            session = await self._attempt()
            ending = session.machine.ending
            retry_after = 0.0
            if isinstance(ending, Receipt) and self._unconfirmed is not None:
                state.memory = self._unconfirmed
            self._unconfirmed = None
            state.ended(time.time_ns())
            if session.objection:
                raise InputError(explain(session.objection, self._terms))
            self.endings[str(session.outcome)] += 1
            if not self.quiet and session.outcome != "refused":
                log.info("Attempt %d: %s.", state.attempts, session.outcome)
            if isinstance(ending, Refuse):
                if ending.finished:
                    return self.RUN_IS_OVER
                retry_after = min(ending.retry_after, LONGEST_RETRY_AFTER) if ending.retry_after > 0 else 0.0
        return f"This device has made the {state.attempts} attempts that the run allows it."

    async def test_broker(self) -> None:
        """Only once for a state file, since it costs as much as one frame of an update."""
        deployment = self._scenario.deployment
        size = min(deployment.frame_size, longest_update(self._scenario, self._work.maker.spec))
        tested = f"{self._access.shown} {size}"
        while self._state.tested != tested:
            try:
                await check_device(self._access, deployment.name, size, mqtt_keep_alive(self._scenario))
            except ConnectionFailed as error:
                await self._backoff.failed(error)
            else:
                self._state.tested = tested
                self._state.save()

    async def _await_turn(self, by_appointment: bool) -> None:
        if self.endings and not by_appointment:  # the first check-in is at once
            await asyncio.sleep(random.expovariate(SECOND / self._scenario.population.check_in_interval))

    async def _until_eligibility_is(self, wanted: bool) -> None:
        is_first = True
        while self._eligible and bool(await asyncio.to_thread(self._eligible)) != wanted:
            if wanted and is_first:
                log.info("Waiting until this device is eligible.")
            is_first = False
            await asyncio.sleep(min(ELIGIBILITY_SECONDS, self._keep_alive / 4))

    def _admitted(self, admit: Admit, admission: Admission | None) -> None:
        wanted = with_settings(self._scenario, admission.settings) if admission else self._scenario
        self._wanted = for_device(wanted)
        self._state.cap = wanted.participation_cap
        if self._state.used_up:
            raise InputError(
                f"this device has already made the {self._state.cap} attempts that the run allows"
            )
        self._state.admitted(admit)

    async def _take_settings(self) -> None:
        wanted = self._wanted
        if (wanted.training, wanted.privacy) != (self._applied.training, self._applied.privacy):
            if not self.quiet:
                log.info(
                    "The server's training or privacy settings differ from this device's: using the server's."
                )
            self._work = await asyncio.to_thread(self._work.under, wanted)
            self._applied = wanted

    async def _train(self, order: Train, session: DeviceSession) -> Result | None:
        """None gives the attempt up."""
        job = self._work.plan(order.admit, self._seconds_per_example)
        training = asyncio.ensure_future(asyncio.to_thread(self._work.run, job, order, self._state.memory))
        try:
            return await asyncio.shield(training)
        finally:  # a thread cannot be stopped, and it may be changing the memory
            await asyncio.wait([training])

    async def _carry_out(self, order: Train | Location | None, session: DeviceSession) -> None:
        if isinstance(order, Location):
            model = await download(self._scenario.deployment.store_url or "", order, self._access.authority)
            order = None if model is None else session.fetched(order, model, _now())
        await self._take_settings()
        result = order and await self._train(order, session)
        if not result:
            return session.abandon()
        self._seconds_per_example = result.seconds_per_example
        update = result.update
        self._unconfirmed = update.memory
        self._state.save()  # what the stages noted of the update, before it can leave
        # Beside the time that training took, the speed would tell how many examples there are.
        private = self._scenario.privacy.clip is not None or self._scenario.secure_aggregation.enabled
        session.trained(update.upload, update.body, 0.0 if private else self._seconds_per_example, _now())

    async def _leave_when_ineligible(self, session: DeviceSession) -> None:
        await self._until_eligibility_is(False)
        session.abandon(is_unavailable=True)

    async def _attempt(self) -> DeviceSession:
        scenario = self._scenario
        machine = self._role.new_device(new_token())
        name = str(self._work.device) if scenario.population.addressable else ""
        check_in = machine.check_in(self._traits, self._state.last_window, name)
        session = DeviceSession(
            scenario, machine, check_in, self._largest_body, self._admitted, random.Random(), _now()
        )
        self._link = DeviceConnection(scenario, self._access, session, self._backoff, self.quiet)
        if self._eligible:
            self._link.start(self._leave_when_ineligible(session))
        await self._link.run(lambda order: self._carry_out(order, session), self.played_link)
        return session


def run_until_stopped(start: Callable[[], Any]) -> str:
    try:
        return run_loop(start())
    except KeyboardInterrupt:
        return "Stopped."
