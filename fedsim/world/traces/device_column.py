"""Chooses the column that tells a table's devices apart.

A column that numbers the rows is never taken in silence, nor is one where another would give other devices.
"""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from fedsim.errors import InputError
from fedsim.io.names import listed
from fedsim.world.traces.column_names import DEVICE, NAMES, OTHER_DEVICES, ROW_OR_DEVICE, USER
from fedsim.world.traces.intervals import Rows
from fedsim.world.traces.trace_table import FILE, FOLDER, TraceTable


def _is_unique(table: TraceTable, column: str) -> bool:
    return len(pc.unique(table.cells.columns[column])) == len(table.cells)


def _which_device(table: TraceTable, columns: Sequence[str]) -> InputError:
    return table.question(
        f"the device may be in any of the columns {listed(columns)}; "
        f'say which, as in columns = {{ device = "{columns[0]}" }}'
    )


def _device_by_file(table: TraceTable) -> str:
    files = table.codes(FILE)
    rivals = [name for name in table.named(*ROW_OR_DEVICE) if not _is_unique(table, name)]
    rivals = [name for name in rivals if not _counts_rows(table, name, files)]
    if FOLDER in table.cells.columns and table.codes(FOLDER).max() < files.max():
        rivals.append(FOLDER)
    if rivals:
        raise _which_device(table, [*rivals, FILE])
    if table.cells.mostly(FILE, r"(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d($|\D)|(?i)^(part|day)[-_]?\d"):
        raise table.question(
            "the files have no device column, and seem to be named by time or by part; if each is a "
            f'device, say columns = {{ device = "{FILE}" }}, and if all are one device, device = ""'
        )
    return FILE


def _counts_rows(table: TraceTable, column: str, files: Rows) -> bool:
    pairs = files.astype(np.int64) * len(files) + table.codes(column)
    return len(np.unique(pairs)) == len(files)


def _best_column(table: TraceTable, used_later: Collection[str]) -> str:
    def ranked(names: Sequence[str]) -> list[str]:
        found = chain.from_iterable(sorted(table.named(name)) for name in names)
        return [column for column in dict.fromkeys(found) if column not in used_later]

    plain = ranked(NAMES["device"])
    clear = plain + [name for name in ranked(OTHER_DEVICES) if name not in plain]
    vague = [name for name in ranked(ROW_OR_DEVICE) if name not in clear]
    if not clear and FILE in table.cells.columns:
        return _device_by_file(table)
    if not clear and not vague:
        raise table.lacks_columns()
    best, *rivals = clear + vague
    if not clear and _is_unique(table, best):  # it may well number the rows
        others = [name for name in table.unused() if name not in used_later and name != best]
        if repeating := [name for name in others if not _is_unique(table, name)]:
            raise _which_device(table, [*repeating, best])
    rivals = [name for name in rivals if name in clear or not _is_unique(table, name)]
    devices = table.codes(best) if rivals else np.zeros(0, np.int32)
    for rival in rivals:
        # A user may own several devices, but what splits a device's rows may be the device itself.
        may_be_coarser = best in table.named(*DEVICE) and rival not in table.named(*DEVICE, *ROW_OR_DEVICE)
        may_be_coarser &= rival in table.named(*USER) or 2 * devices.max() < len(devices)
        is_same = may_be_coarser or table.codes(rival).max() == devices.max()
        if not (is_same and table.is_fixed_by(rival, devices)):
            raise _which_device(table, [best, rival])
    return best


def find_device(table: TraceTable, used_later: Collection[str] = ()) -> str | None:
    """None where the user says that all rows are of one device. `used_later` are columns of other roles."""
    if "device" in table.given:
        return table.find("device")
    return table.roles.take("device", _best_column(table, used_later))
