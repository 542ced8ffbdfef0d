"""When a simulation makes its devices' updates.

An update is a future. It is trained with its whole chunk, at the latest when it is needed. The chunks depend
on neither the number of workers nor the host's speed, so results do not either.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fedsim.draws import Draws
from fedsim.protocol.device import Train
from fedsim.protocol.messages import Admit, Upload
from fedsim.runtime.learning.update_maker import MadeUpdate, Memory, TrainingUpdateMaker, UpdateMaker
from fedsim.runtime.setup import Setup
from fedsim.runtime.virtual_device import DeviceModel
from fedsim.runtime.workers.pool import Workers, start_workers
from fedsim.state import stored_as
from fedsim.updates.pipeline import Body
from fedsim.updates.stage import OnDevice
from fedsim.updates.update import Job, Update, Vector

HELD_BYTES = 256 * 10**6
MOST_HELD = 16_384
_NO_UPDATE = (None, b"")


@stored_as("admission")
class Admission(NamedTuple):
    """An entry of the engine's ADMISSION."""

    attempt: int
    device: int
    region: int
    examples: int
    participation: int
    tier: int
    time_per_example: float
    expected: float

    @classmethod
    def from_stored(cls, **fields: Any) -> "Admission":
        return cls(**fields)


def as_objects(admissions: np.ndarray) -> list[Admission]:
    return list(map(Admission._make, admissions.tolist()))


@stored_as("stateless")
class Training:
    """Charges the time of local work, and keeps nothing. That is all that a timing-only run needs."""

    chunk_size = MOST_HELD
    """Updates that go to the server at once."""
    most_held = MOST_HELD
    """Updates that may wait to be delivered together."""
    needs_orders = False
    """Whether it has any use for `begin`."""
    decides_duration = False
    """Whether a plug-in may change the job. Then `begin` and `duration` are called after the download."""

    def __init__(self, setup: Setup, maker: UpdateMaker, reads_update: bool) -> None:
        self.maker = maker
        self.device_model = DeviceModel(setup)
        self.is_lazy = not reads_update
        """Whether an upload can be timed before its bytes exist."""

    def _plan(self, admission: Any, admit: Admit, seed: int) -> Job:
        """`admission` has the attributes of the engine's ADMISSION."""
        speed = self.device_model.time_per_example(admission)
        job = self.maker.plan(admission.device, admission.examples, admit, seed, speed)
        job.tier = self.device_model.tier_names[admission.tier]
        return job

    def begin(self, tokens: list[str], admissions: np.ndarray, orders: list[Train]) -> None:
        """These attempts will train from these models."""

    def duration(self, token: str, admission: Any) -> float:
        return self.device_model.training_time(admission, self._plan(admission, Admit(0, 0, 0), 0))

    def prepare(self, tokens: list[str]) -> None:
        """These attempts' updates are needed now."""

    async def updates(
        self, tokens: list[str], examples: list[int], wanted: list[bool]
    ) -> tuple[list[Upload | None], list[Body]]:
        """For an attempt that is not `wanted` there is None and an empty body."""
        made = {count: self.maker.placeholder(count) for count in set(examples)}
        updates = [
            made[count] if is_wanted else _NO_UPDATE
            for count, is_wanted in zip(examples, wanted, strict=True)
        ]
        return [upload for upload, _ in updates], [body for _, body in updates]

    def end(self, tokens: list[str], records: np.ndarray, have_receipts: np.ndarray) -> None:
        """These attempts are over."""


class RealTraining(Training, ABC):
    """Its updates have bytes."""

    needs_orders = True

    def __init__(self, setup: Setup, maker: UpdateMaker, reads_update: bool) -> None:
        super().__init__(setup, maker, reads_update)
        self.is_lazy = maker.spec.uplink.exact_size and not reads_update

    @abstractmethod
    async def _update(self, token: str) -> MadeUpdate: ...

    async def updates(
        self, tokens: list[str], examples: list[int], wanted: list[bool]
    ) -> tuple[list[Upload | None], list[Body]]:
        made = [
            await self._update(token) if is_wanted else None
            for token, is_wanted in zip(tokens, wanted, strict=True)
        ]
        return [each.upload if each else None for each in made], [each.body if each else b"" for each in made]


@stored_as("sequential_training", orders="_orders")
class SequentialTraining(RealTraining):
    """Makes each update alone and on the event loop, for vertical training and Flower's clients."""

    def __init__(self, setup: Setup, maker: UpdateMaker, reads_update: bool) -> None:
        super().__init__(setup, maker, reads_update)
        self._orders: dict[str, tuple[Admission, Train]] = {}

    def begin(self, tokens: list[str], admissions: np.ndarray, orders: list[Train]) -> None:
        for token, admission, order in zip(tokens, as_objects(admissions), orders, strict=True):
            self._orders[token] = (admission, order)

    async def _update(self, token: str) -> MadeUpdate:
        admission, order = self._orders[token]
        return self.maker.make(self._plan(admission, order.admit, admission.attempt), order.model, {})

    def end(self, tokens: list[str], records: np.ndarray, have_receipts: np.ndarray) -> None:
        for token in tokens:
            self._orders.pop(token, None)


def even_chunks(cohort: int, most: int) -> int:
    """The chunk size that two workers share best. It may not depend on how many there really are."""
    pairs = math.ceil(cohort / (2 * most))
    sizes = {count: math.ceil(cohort / (2 * count)) for count in range(pairs, pairs + pairs // 2 + 1)}
    return sizes[min(sizes, key=lambda count: count * sizes[count])]


@stored_as("chunk")
@dataclass(eq=False)
class Chunk:
    """Devices that start from the same version, and are trained together."""

    weights: Vector
    jobs: list[Job]


@stored_as("pending_update")
@dataclass(slots=True)
class Pending:
    device: OnDevice
    expected: float
    """When its update should arrive. Infinite for one that is known to fail first."""
    chunk: Chunk | None = None
    place: int = 0


@stored_as(
    "chunked_training",
    pending="_pending",
    waiting="_waiting",
    memory="_memory",
    unconfirmed="_unconfirmed",
)
class ChunkedTraining(RealTraining):
    """Trains chunks on the workers."""

    maker: TrainingUpdateMaker

    def __init__(
        self, setup: Setup, maker: TrainingUpdateMaker, workers: Workers, reads_update: bool
    ) -> None:
        super().__init__(setup, maker, reads_update)
        server = setup.scenario.server
        self.decides_duration = any(stage.may_change_work for stage in maker.spec.stages)
        most = workers.chunk_size
        self.chunk_size = even_chunks(server.cohort, most) if server.mode == "sync" else most
        chunks = HELD_BYTES // (4 * maker.spec.layout.size * self.chunk_size)
        self.most_held = self.chunk_size * min(max(chunks, 8), 256)  # the most chunks that train at once
        self._is_asynchronous = server.mode != "sync"
        # Otherwise a round's updates are needed all at once, and its late ones need never be trained.
        self._trains_ahead = (self._is_asynchronous or not self.is_lazy) and not self.decides_duration
        self._workers = workers
        self._seeds = Draws(setup.scenario.seed, "local training")
        self._pending: dict[str, Pending] = {}
        self._waiting: dict[int, dict[str, Pending]] = {}
        """Those that are in no chunk yet, by version."""
        self._memory: dict[int, Memory] = {}
        self._unconfirmed: dict[str, Memory] = {}
        """By token: what a device's memory becomes when its receipt arrives."""
        self._models: dict[int, tuple[Vector, dict[str, Vector]]] = {}
        self._results: WeakKeyDictionary[Chunk, Future[list[Update]]] = WeakKeyDictionary()

    def _read_model(self, order: Train) -> tuple[Vector, dict[str, Vector]]:
        version = order.admit.version
        if version not in self._models:
            if len(self._models) == 8:
                del self._models[min(self._models)]
            self._models[version] = self.maker.read_model(order.model, version)
        return self._models[version]

    def _memory_of(self, device: int) -> Memory:
        return self._memory.setdefault(device, {}) if self.maker.spec.needs_memory else {}

    def _as_it_is_now(self, device: OnDevice) -> OnDevice:
        """An earlier update of the same device may have been delivered since this attempt began."""
        if self.maker.spec.needs_memory:
            return replace(device, memory=self._memory_of(device.job.device))
        return device

    def begin(self, tokens: list[str], admissions: np.ndarray, orders: list[Train]) -> None:
        seeds = self._seeds.integers(admissions["device"], admissions["participation"]).tolist()
        for token, admission, order, seed in zip(tokens, as_objects(admissions), orders, seeds, strict=True):
            job = self._plan(admission, order.admit, seed)
            weights, heard = self._read_model(order)
            device = self.maker.begin(job, weights, heard, self._memory_of(admission.device))
            pending = Pending(device, admission.expected)
            self._pending[token] = pending
            if device.base is weights:
                self._waiting.setdefault(job.version, {})[token] = pending
            else:  # a stage has given it weights of its own
                pending.chunk = Chunk(device.base, [job])
        if self._trains_ahead and len(self._pending) <= self.most_held:
            self._train_ahead(orders[-1].admit.version, self.chunk_size)
            if self._is_asynchronous:  # no more attempts will start from the version before
                self._train_ahead(orders[-1].admit.version - 1, 1)

    def _train_ahead(self, version: int, least: int) -> None:
        """Start the chunks that would have at least so many devices."""
        likely = self._likely(version)
        for start in range(0, len(likely) - least + 1, self.chunk_size):
            self._future(self._make_chunk(version, likely[start : start + self.chunk_size]))

    def _likely(self, version: int) -> list[str]:
        """Those in no chunk that are not known to fail, in the order in which they should arrive."""
        waiting = self._waiting.get(version, {})
        order = sorted((pending.expected, token) for token, pending in waiting.items())
        return [token for expected, token in order if expected < math.inf]

    def duration(self, token: str, admission: Any) -> float:
        return self.device_model.training_time(admission, self._pending[token].device.job)

    def prepare(self, tokens: list[str]) -> None:
        needed: dict[int, list[str]] = {}
        for token in tokens:
            if (pending := self._pending[token]).chunk is None:
                needed.setdefault(pending.device.job.version, []).append(token)
        for version, members in needed.items():
            for start in range(0, len(members), self.chunk_size):
                chunk = self._make_chunk(version, members[start : start + self.chunk_size])
                is_only = len(needed) == 1 and len(members) <= self.chunk_size
                submit = self._workers.submit_awaited if is_only else self._workers.submit
                self._results[chunk] = submit(chunk.weights, chunk.jobs)

    def _make_chunk(self, version: int, tokens: list[str]) -> Chunk:
        """Of these updates, filled up with those that should arrive next."""
        waiting = self._waiting[version]
        members = [waiting.pop(token) for token in tokens]
        if room := self.chunk_size - len(members):
            members += [waiting.pop(token) for token in self._likely(version)[:room]]
        if not waiting:
            del self._waiting[version]
        chunk = Chunk(members[0].device.base, [pending.device.job for pending in members])
        for place, pending in enumerate(members):
            pending.chunk = chunk
            pending.place = place
        return chunk

    def _future(self, chunk: Chunk) -> Future[list[Update]]:
        if chunk not in self._results:  # also after a resume, since results are not checkpointed
            self._results[chunk] = self._workers.submit(chunk.weights, chunk.jobs)
        return self._results[chunk]

    async def _update(self, token: str) -> MadeUpdate:
        pending = self._pending.pop(token)
        assert pending.chunk is not None
        future = self._future(pending.chunk)
        update = (future.result() if future.done() else await asyncio.wrap_future(future))[pending.place]
        made = self.maker.finish(update, self._as_it_is_now(pending.device))
        if self.maker.spec.needs_memory and self.is_lazy:
            # The upload is over, so the receipt is certain, and this batch may hold the device's next update.
            self._memory[pending.device.job.device] = made.memory
        elif self.maker.spec.needs_memory:
            self._unconfirmed[token] = made.memory
        return made

    def end(self, tokens: list[str], records: np.ndarray, have_receipts: np.ndarray) -> None:
        columns = (records["device"].tolist(), records["trained"].tolist(), have_receipts.tolist())
        for token, device, trained, has_receipt in zip(tokens, *columns, strict=True):
            memory = self._unconfirmed.pop(token, None)
            if memory is not None and has_receipt:
                self._memory[device] = memory
            if token in self._pending:
                self._abandon(token, trained >= 0)

    def _abandon(self, token: str, was_sending: bool) -> None:
        pending = self._pending.pop(token)
        if was_sending:  # though the update was never computed
            self.maker.send(self._as_it_is_now(pending.device))
        if pending.chunk is None:
            waiting = self._waiting[pending.device.job.version]
            del waiting[token]
            if not waiting:
                del self._waiting[pending.device.job.version]


@contextmanager
def start_training(setup: Setup, reads_update: bool) -> Iterator[Training]:
    """`reads_update` says that a device needs its update's real bytes before it can send anything."""
    maker = setup.learning.update_maker(setup.scenario, setup.pipeline_spec)
    task = setup.task
    if not isinstance(maker, TrainingUpdateMaker):
        yield Training(setup, maker, reads_update)
    elif task is None:
        yield SequentialTraining(setup, maker, reads_update)
    else:
        with start_workers(setup.scenario, task) as workers:
            yield ChunkedTraining(setup, maker, workers, reads_update)
