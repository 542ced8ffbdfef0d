"""A real server and real devices in this process, around a mosquitto with any settings."""

import asyncio
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from unittest.mock import patch

from runtime.deploy.rig import wait_for
from support import TIMING

from fedsim.runtime.deploy import server
from fedsim.runtime.deploy.device.client import DeviceClient
from fedsim.runtime.deploy.device.local_work import LocalWork
from fedsim.runtime.deploy.device.state import DeviceState
from fedsim.runtime.loop import cancel_and_wait, run_loop
from fedsim.runtime.mqtt.access import Access
from fedsim.runtime.mqtt.brokers import find_mosquitto, free_port
from fedsim.runtime.setup import set_up
from fedsim.scenario.load import load_scenario

PATIENCE = 120


def one_round(devices, size, keys=None):
    population = {"size": devices, "check_in_interval": "0.2 s", "profile": "phones"}
    tables = {"population": population, "server": {"cohort": devices}, "stop": {"rounds": 1}}
    return load_scenario(TIMING | tables, {"task.model.bytes": size, **(keys or {})})


@contextmanager
def listening(words, port):
    with subprocess.Popen(words, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:

            def listens():
                assert process.poll() is None
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            wait_for(listens, "the broker")
            yield port
        finally:
            process.kill()


def stock_mosquitto(folder, *lines):
    """Gives its port. Only the listener differs from the defaults, unless `lines` say more."""
    port = free_port()
    path = Path(folder, f"{port}.conf")
    user = ["user root"] * (os.geteuid() == 0)
    path.write_text("\n".join([f"listener {port} 127.0.0.1", "allow_anonymous true", *user, *lines, ""]))
    return listening([find_mosquitto(), "-c", path], port)


def local(port):
    return f"mqtt://127.0.0.1:{port}"


def devices_of(scenario, url, count=None, kind=DeviceClient, traits=None, **options):
    setup = set_up(scenario, deployed=True)
    devices = []
    for number in range(count or scenario.population.size):
        work = LocalWork.on_share(setup, number)
        devices.append(kind(work, Access(url), DeviceState(scenario), traits or {"tier": "a"}, **options))
        devices[-1].quiet = True
    return devices


def play(devices, patience=PATIENCE):
    """Until one hears that the run is over."""

    async def work():
        tasks = [asyncio.create_task(device.run()) for device in devices]
        try:
            return await asyncio.wait_for(next(asyncio.as_completed(tasks)), patience)
        finally:
            await cancel_and_wait(*tasks)

    return run_loop(work())


class Served:
    """`run` is set on leaving the block, which interrupts a server that has not finished."""

    def __init__(self, scenario, folder, url, **options):
        self._arguments = (set_up(scenario, deployed=True), Path(folder), Access(url))
        self._options = options
        self._interrupt = Event()
        self._thread = ThreadPoolExecutor(1)
        self.server = None

    def _run(self, work):
        return run_loop(work(self._interrupt))

    def __enter__(self):
        served = self

        class Watched(server.Server):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                served.server = self

        with patch.multiple(server, Server=Watched, run_until_interrupted=self._run):
            self.ending = self._thread.submit(server.serve, *self._arguments, **self._options)
            wait_for(
                lambda: self.ending.done() or (self.server and self.server._mqtt.connected), "the server"
            )
        if self.ending.done():
            self.ending.result()
        return self

    def __exit__(self, *error):
        self._interrupt.set()
        self._thread.shutdown()
        if not error[0]:
            self.run = self.ending.result()
