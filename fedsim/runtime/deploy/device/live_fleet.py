"""`fedsim fleet`: a scenario's devices in real time, each on its own connection.

They take the times and have the dropouts of the simulation's `DeviceModel`.
"""

import asyncio
import random
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fedsim.clock import NEVER, SECOND
from fedsim.errors import InputError
from fedsim.protocol.device import Train
from fedsim.runtime.deploy.device.client import DeviceClient
from fedsim.runtime.deploy.device.connection import PlayedLink
from fedsim.runtime.deploy.device.local_work import LocalWork, Result, SharedSetup
from fedsim.runtime.deploy.device.session import DeviceSession
from fedsim.runtime.deploy.device.state import DeviceState
from fedsim.runtime.loop import cancel_and_wait
from fedsim.runtime.mqtt.access import Access, log
from fedsim.runtime.setup import Setup
from fedsim.runtime.virtual_device import DeviceModel
from fedsim.world.population.population import Traits

REPORT_SECONDS = 10
CONNECTING_AT_ONCE = 16


class VirtualDevice(DeviceClient):
    """Takes as long as its tier would. It paces its upload, but gets the model at once and waits."""

    quiet = True

    def __init__(
        self,
        setup: Setup,
        access: Access,
        traits: Traits,
        weight: float,
        trainers: ThreadPoolExecutor,
        shared: SharedSetup,
    ) -> None:
        population = setup.population
        work = LocalWork.on_share(setup, traits.device, population.tiers[traits.tier].name, shared)
        super().__init__(work, access, DeviceState(setup.scenario), population.coarse_traits(traits))
        self._population = population
        self._own = traits
        self.played_link = PlayedLink(1 / traits.uplink, traits.round_trip / SECOND)
        self._trainers = trainers
        self._rate = weight * SECOND / population.check_in_interval
        self._zero = time.monotonic_ns()
        self._available_until = NEVER
        self._device_model = DeviceModel(setup)

    def _elapsed(self) -> int:
        return time.monotonic_ns() - self._zero

    async def _await_turn(self, by_appointment: bool) -> None:
        while True:
            await asyncio.sleep(0 if by_appointment else random.expovariate(self._rate))
            now = self._elapsed()
            by_appointment = False
            starts, ends = self._population.availability.interval(
                np.array([self._own.device]), np.array([now])
            )
            if starts[0] <= now:
                self._available_until = int(ends[0])
                return
            await asyncio.sleep((starts[0] - now) / SECOND)

    async def _train(self, order: Train, session: DeviceSession) -> Result | None:
        own = self._own
        model = self._device_model
        started = self._elapsed()
        speed = model.time_per_example(own) / SECOND
        job = self._work.plan(order.admit, speed)
        dropout = model.time_to_dropout(own, self._state.attempts - 1, job)
        lasts = min(dropout, self._available_until - started)
        downloaded = own.round_trip + model.download_time(own)
        trained = downloaded + model.training_time(own, job)
        if lasts >= trained:
            await self._sleep_until(started + downloaded)
            session.downloaded(time.monotonic_ns())
            result = await asyncio.get_running_loop().run_in_executor(
                self._trainers, self._work.run, job, order, self._state.memory
            )
            if lasts >= trained + model.upload_time(own):
                await self._sleep_until(started + trained)
                return Result(result.update, speed)
        # The server learns of a device that has left only after the keep-alive.
        await self._sleep_until(started + lasts + self._keep_alive * SECOND)
        session.abandon(is_unavailable=lasts < dropout)
        return None

    async def _sleep_until(self, elapsed: float) -> None:
        await asyncio.sleep((elapsed - self._elapsed()) / SECOND)


def allow_connections(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + 256
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise InputError(
            f"{count:,} devices need {needed:,} open files, and the limit is {hard:,}: raise ulimit -n"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def _format(devices: list[VirtualDevice]) -> str:
    endings = sum((device.endings for device in devices), Counter[str]())
    return ", ".join(f"{count:,} {name}" for name, count in endings.most_common()) or "none has ended"


async def _report(devices: list[VirtualDevice]) -> None:
    while True:
        await asyncio.sleep(REPORT_SECONDS)
        log.info("%d connected. Check-ins: %s.", sum(each.connected for each in devices), _format(devices))


async def play(setup: Setup, access: Access, numbers: range) -> str:
    """Until the server says that the run is over, or every device has reached its cap."""
    population = setup.population
    ids = np.array(numbers)
    # paho connects, and shakes hands, on a thread of the default executor.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(CONNECTING_AT_ONCE))
    with ThreadPoolExecutor(setup.scenario.run.workers or 1) as trainers:
        weights = population.check_in_weights(ids, setup.workload).tolist()
        shared = SharedSetup()
        devices = [
            VirtualDevice(setup, access, traits, weight, trainers, shared)
            for traits, weight in zip(population.traits(ids, setup.workload), weights, strict=True)
            if weight > 0
        ]
        for device in devices[:1]:
            await device.test_broker()
        log.info("Playing %d devices through %s", len(devices), access.shown)
        tasks = {asyncio.create_task(device.run()): device for device in devices}
        reporter = asyncio.create_task(_report(devices))
        ending = "Every device has reached its cap."
        try:
            for next_done in asyncio.as_completed(tasks):
                if (reason := await next_done) == DeviceClient.RUN_IS_OVER:
                    ending = reason
                    break
        finally:
            await cancel_and_wait(reporter, *tasks)
    return f"{ending} Check-ins: {_format(devices)}."
