"""Reads availability traces in every supported format, and writes the interval form.

What is written reads back as the same loop. A key for reading that a file has no use for is named in a note.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from fedsim.clock import SECOND
from fedsim.io.names import listed
from fedsim.scenario.world.population import Trace
from fedsim.world.traces.cleaning import Recording
from fedsim.world.traces.formats import (
    aws_iot,
    azure_iot_hub,
    emqx,
    event_tables,
    interval_lists,
    interval_tables,
    models,
    mosquitto,
    state_logs,
)
from fedsim.world.traces.intervals import Intervals
from fedsim.world.traces.looping import looped
from fedsim.world.traces.source import open_source
from fedsim.world.traces.trace_table import FORMULA

FORMATS = (
    models,
    interval_lists,
    state_logs,
    mosquitto,
    # From here on the file must be a table.
    aws_iot,
    azure_iot_hub,
    emqx,
    interval_tables,
    event_tables,
)
"""The first that matches reads the file. A new format is a module in `formats` and a line here."""


def read_trace(source: Trace | Path) -> Recording:
    settings = source if isinstance(source, Trace) else Trace(path=source)
    with open_source(settings) as opened, np.errstate(over="ignore", invalid="ignore"):
        recording = next(form for form in FORMATS if form.matches(opened)).read(opened)
    for key in ("heartbeat_timeout", "eligible", "on_before_first_off"):
        is_set = getattr(settings, key) not in (Trace.model_fields[key].default, "none", False, [])
        if is_set and key not in recording.applied:
            recording.notes.append(f"{key} has no effect on {recording.reading.form}")
    recording.notes.extend(_outsiders(recording.recorded))
    return looped(recording, settings)


def _outsiders(trace: Intervals) -> list[str]:
    """A broker's log also has the operator's own services, which are connected all the time."""
    shares = trace.shares()
    rows = np.flatnonzero(shares > 0.9)
    part = shares[rows].sum() / (shares.sum() or 1)
    if not (0 < len(rows) <= len(shares) / 20 and part > 0.1):
        return []
    return [
        f"{listed([trace.names[row] for row in rows])}: nearly always available, with {part:.0%} of all the "
        "available time; remove any that is a service and not a device"
    ]


def encode_trace(trace: Intervals, suffix: str) -> memoryview:
    """A device that is never available gets an empty interval, and periods are kept, so nothing is lost."""
    idle = np.flatnonzero(trace.shares() == 0)
    places = np.searchsorted(trace.rows, idle)
    rows = np.insert(trace.rows, places, idle)
    times = {"start_s": np.insert(trace.starts, places, 0), "end_s": np.insert(trace.ends, places, 0)}
    if trace.own_periods is not None or trace.period != trace.ends.max():
        times["period_s"] = trace.periods[rows]
    seconds = {name: t / SECOND if (t % SECOND).any() else t // SECOND for name, t in times.items()}
    buffer = pa.BufferOutputStream()
    if suffix == ".parquet":
        pq.write_table(pa.table({"device": pa.array(trace.names).take(rows), **seconds}), buffer)
        return memoryview(buffer.getvalue())
    names = ["'" + name if FORMULA.match(name) else name for name in trace.names]
    table = pa.table({"device": pa.array(names).take(rows), **seconds})
    separator = "\t" if suffix == ".tsv" else ","
    quoting = "needed" if set("".join(names)) & set('",;|\t\r\n') else "none"
    buffer.write(f"{separator.join(table.column_names)}\n".encode())
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=quoting)
    pyarrow.csv.write_csv(table, buffer, options)
    return memoryview(buffer.getvalue())
