"""Ways to go through a log of attempts that may not fit in memory: by time, by device, or as totals.

Stretches and classes each cover the log once, so a result does not depend on how many of them there are.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from fedsim.results.attempt_log import COUNTS
from fedsim.results.run_files import RunFiles

if TYPE_CHECKING:
    import pandas as pd

ATTEMPTS_PER_STRETCH = 500_000
_MIXER = np.uint64(0x9E3779B97F4A7C15)
"""Spreads device numbers evenly over the classes, whatever pattern they have."""


def stretches(run: RunFiles, ends: np.ndarray) -> list[range]:
    """Groups consecutive periods, which end at these times, so that each group has few enough attempts."""
    counts, _, last = run.attempt_parts.T
    order = np.argsort(last)
    filled = np.diff(np.cumsum(counts[order]) // ATTEMPTS_PER_STRETCH, prepend=0) > 0
    cuts = np.searchsorted(ends[:-1], last[order][filled], side="right")
    return [range(*pair) for pair in pairwise(sorted({0, *cuts.tolist(), len(ends)}))]


def span(ends: np.ndarray, stretch: range) -> tuple[float, float]:
    """When a stretch begins and ends. The last one takes all that is left."""
    start = ends[stretch.start - 1] if stretch.start else 0
    return start, ends[stretch.stop - 1] if stretch.stop < len(ends) else np.inf


@dataclass(frozen=True)
class DeviceClass:
    number: int
    classes: int

    def has(self, devices: np.ndarray) -> np.ndarray:
        width = (2**64 - 1) // self.classes
        first = self.number * width
        last = first + width - 1 if self.number + 1 < self.classes else 2**64 - 1
        mixed = devices.astype(np.uint64) * _MIXER
        return (first <= mixed) & (mixed <= last)


def device_classes(run: RunFiles, attempts_each: int, during: tuple[float, float]) -> list[DeviceClass]:
    """Enough that each has at most about `attempts_each` of the attempts between two times."""
    classes = int(run.attempt_parts[run.parts_during(during), 0].sum()) // attempts_each + 1
    return [DeviceClass(number, classes) for number in range(classes)]


def totals_by(run: RunFiles, text: str, *names: str, outcome: str | None = None) -> "pd.DataFrame":
    """The `attempts`, and the sums of the named columns, for each value that a column of text has.

    With an `outcome`, only the attempts that have it count.
    """
    import pandas as pd

    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(names) + 1))
    for each in run.attempt_batches(text, *names, *(["outcome"] if outcome else [])):
        if outcome:
            kept = each["outcome"] == outcome
            each = {name: column[kept] for name, column in each.items()}
        codes = each[text].codes.astype(np.intp)
        columns = (np.fmax(each[name], 0) if each[name].dtype.kind == "f" else each[name] for name in names)
        sums = np.array([*(np.bincount(codes, column) for column in columns), np.bincount(codes)])
        for code in np.flatnonzero(sums[-1]):
            totals[each[text].categories[code]] += sums[:, code]
    table = (
        pd.DataFrame.from_dict(totals, "index", float, [*names, "attempts"]).sort_index().rename_axis(text)
    )
    return table.astype({name: int for name in table if name in (*COUNTS, "attempts")})
