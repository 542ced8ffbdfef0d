"""Updates as whole numbers on a grid that a round's devices share, so that they can be summed under masks.

The ring is sized for the whole cohort at its extreme values, so a sum never wraps.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedsim.draws import Draws
from fedsim.state import stored_as
from fedsim.updates.compression.codecs import Bytes
from fedsim.updates.update import Update, Vector

Floats = NDArray[np.float64]

WIDE_ONE = 2**24
"""Wide values have 24 bits on each side of the point, which leaves room to add 2**15 of them."""
_STATISTICS = 6
_SIGNS = Draws(0, "rotation before masking")


@stored_as("summand")
@dataclass(slots=True)
class Summand:
    """Both arrays wrap around. The ring of `narrow` may be smaller than its type: high bits are ignored."""

    wide: NDArray[np.uint64]
    """Statistics, the stages' extras and the model's buffers, whose scales are not known."""
    narrow: NDArray[np.uint32]
    """The parameters."""

    def __iadd__(self, other: "Summand") -> Self:
        self.wide += other.wide
        self.narrow += other.narrow
        return self

    def __isub__(self, other: "Summand") -> Self:
        self.wide -= other.wide
        self.narrow -= other.narrow
        return self


@stored_as("grid")
@dataclass(frozen=True, slots=True)
class Grid:
    """What the server chooses for one round."""

    range: float
    """Values beyond it are cut."""
    most_examples: int
    """A device scales its update by its own examples over this."""
    longest: float
    """Under differential privacy, the L2 length that rounding may not exceed. Otherwise zero."""
    rotation: int


@dataclass(frozen=True, slots=True)
class Opened:
    update: Update
    """The weighted mean, with the extras summed."""
    peak: float
    """The geometric mean of each update's largest magnitude, or zero where it was not disclosed."""
    clipped: float


@stored_as("ring")
@dataclass(frozen=True, slots=True)
class Ring:
    parameters: int
    buffers: int
    extras: tuple[tuple[str, int], ...]
    value_bits: int
    rotate: bool
    cohort: int

    @property
    def steps(self) -> int:
        """The grid has this many steps on each side of zero."""
        return (1 << self.value_bits - 1) - 1

    @property
    def bits(self) -> int:
        """Enough that a whole cohort at either extreme does not wrap."""
        return (2 * self.steps * self.cohort).bit_length()

    @property
    def _extra_count(self) -> int:
        return sum(length for _, length in self.extras)

    @property
    def wide_count(self) -> int:
        return _STATISTICS + self._extra_count + self.buffers

    @property
    def packed_size(self) -> int:
        whole, rest = divmod(self.bits, 8)
        return 8 * self.wide_count + whole * self.parameters + rest * -(-self.parameters // 8)

    def zero(self) -> Summand:
        return Summand(np.zeros(self.wide_count, np.uint64), np.zeros(self.parameters, np.uint32))

    def first_range(self) -> float:
        """A guess. With few bits it errs on the small side, since cutting hurts less than coarse steps."""
        return min(2.0, 2.0 ** (self.value_bits - 8))

    def range_after(self, peak: float) -> float:
        """The more bits there are, the more are spent on room for updates to differ and to grow."""
        return peak * 2 ** (self.value_bits / 4)

    def range_within(self, length: float) -> float:
        """For updates of which only the L2 length may be known."""
        return length * min(1.0, math.sqrt(2 ** (self.value_bits + 1) / self.parameters))

    def _turn(self, values: Floats, grid: Grid, back: bool = False) -> Floats:
        """Random signs and an orthonormal cosine transform spread large values over all coordinates."""
        if not self.rotate:
            return values
        from scipy.fft import dct, idct

        signs = np.where(_SIGNS.uniforms(grid.rotation, np.arange(len(values))) < 0.5, -1.0, 1.0)
        return idct(values, norm="ortho") * signs if back else dct(values * signs, norm="ortho")

    def quantize(
        self, plain: Vector, examples: int, loss: float, grid: Grid, generator: np.random.Generator
    ) -> Summand:
        """`plain` is the extras, then the delta."""
        extras, delta, buffers = np.split(
            plain.astype(float), np.cumsum([self._extra_count, self.parameters])
        )
        weight = examples / grid.most_examples
        delta = self._turn(delta, grid)
        # In place where it can be, since a small device has room for few copies of a model.
        is_negative = np.signbit(delta)
        scaled = np.abs(delta, out=delta)
        statistics = [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
        if not grid.longest:
            if math.isfinite(loss):
                statistics[1:3] = weight * loss, weight
            if peak := scaled.max():
                statistics[3:] = weight * math.log2(peak), weight, float(np.mean(scaled > grid.range))
        np.minimum(scaled, grid.range, out=scaled)
        scaled *= weight * self.steps / grid.range
        chance = generator.random(len(scaled), np.float32)
        narrow = np.empty(len(scaled), np.int32)
        np.add(scaled, chance, out=narrow, casting="unsafe")  # which rounds down
        np.minimum(narrow, self.steps, out=narrow)
        if grid.longest:
            allowed = max(0.0, grid.longest**2 - np.square(buffers).sum()) * (self.steps / grid.range) ** 2
            while (squares := np.einsum("i,i", narrow, narrow, dtype=np.float64)) > allowed:
                scaled *= 0.9999 * math.sqrt(allowed / squares) * (0.99 if self.value_bits <= 8 else 1)
                np.add(scaled, chance, out=narrow, casting="unsafe")
        np.negative(narrow, out=narrow, where=is_negative)
        wide = np.concatenate([statistics, extras, weight * buffers]).clip(-WIDE_ONE, WIDE_ONE) * WIDE_ONE
        return Summand(wide.astype(np.int64).view(np.uint64), narrow.view(np.uint32))

    def signed(self, total: Summand) -> NDArray[np.int32]:
        spare = 32 - self.bits
        return (total.narrow << spare).view(np.int32) >> spare

    def open(self, total: Summand, count: int, examples: int, grid: Grid) -> Opened | None:
        """Read the sum of `count` devices. None if a mask is left in it: each device added a one."""
        if total.wide[0] != count * WIDE_ONE:
            return None
        wide = total.wide.view(np.int64) / WIDE_ONE
        statistics, *extras, buffers = np.split(wide, np.cumsum([_STATISTICS, *dict(self.extras).values()]))
        _, loss, loss_weight, log_peak, peak_weight, clipped = statistics.tolist()
        delta = self._turn(self.signed(total) * np.float64(grid.range / self.steps), grid, back=True)
        with np.errstate(over="ignore"):  # the caller sees divergence in the weights
            mean = (np.concatenate([delta, buffers]) * (grid.most_examples / max(1, examples))).astype("f4")
        named = {name: part.astype(np.float32) for (name, _), part in zip(self.extras, extras, strict=True)}
        update = Update(
            mean, examples, loss / loss_weight if loss_weight else math.nan, named, weight=examples
        )
        peak = 2 ** min(128, max(-60, log_peak / peak_weight)) if peak_weight > 0 else 0.0
        return Opened(update, peak, clipped / count)

    def pack(self, summand: Summand) -> bytes:
        """The wide values, then a plane for each whole byte of the narrow ones and for each further bit."""
        narrow = summand.narrow
        whole = self.bits // 8 * 8
        planes = [(narrow >> shift).astype(np.uint8) for shift in range(0, whole, 8)]
        planes += [np.packbits((narrow >> shift).astype(np.uint8) & 1) for shift in range(whole, self.bits)]
        return b"".join(part.tobytes() for part in (summand.wide.astype("<u8"), *planes))

    def unpack(self, body: Bytes) -> Summand:
        """`body` must have `packed_size` bytes."""
        count = self.parameters
        whole = self.bits // 8 * 8
        wide, rest = np.split(np.frombuffer(body, np.uint8), [8 * self.wide_count])
        narrow = np.zeros(count, np.uint32)
        for shift in (*range(0, whole, 8), *range(whole, self.bits)):
            plane, rest = np.split(rest, [count if shift < whole else -(-count // 8)])
            values = plane if shift < whole else np.unpackbits(plane, count=count)
            narrow |= values.astype(np.uint32) << shift
        return Summand(wide.view("<u8").astype(np.uint64), narrow)
