"""A run's timeline in the Trace Event format, which Perfetto opens.

Attempts on one track never overlap, and a large run gives a uniform sample of its attempts.
"""

import heapq
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fedsim.results.analysis.critical_path import openings
from fedsim.results.folder import write_atomically
from fedsim.results.run_files import RunFiles

MOST_ATTEMPTS = 50_000
_SERVER = 1


def _slice(name: str, process: int, track: int, start: float, end: float, **details: Any) -> dict[str, Any]:
    first = round(start * 1e6)
    last = round(end * 1e6)
    return {
        "ph": "X",
        "name": name,
        "pid": process,
        "tid": track,
        "ts": first,
        "dur": last - first,
        "args": details,
    }


def _title(process: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}


def _rounds(run: RunFiles) -> list[dict[str, Any]]:
    events = [_title(_SERVER, "server")]
    is_sync = run.scenario.server.mode == "sync"
    starts = openings(run) if is_sync else np.r_[0, run.closings.closed.to_numpy(float)]
    free = 0.0
    for opened, each in zip(starts[:-1].tolist(), run.closings.itertuples(), strict=True):
        name = f"round {each.round}" + ("" if each.committed else " (abandoned)")
        events.append(_slice(name, _SERVER, 1, opened, each.closed, reason=each.reason))
        if each.ended > each.closed:
            events.append(_slice(f"aggregate {each.round}", _SERVER, 2, max(each.closed, free), each.ended))
        free = each.ended
    return events


def write_perfetto(run: RunFiles, path: Path) -> int:
    """Each tier is a process, whose attempts share as few tracks as they can. Returns how many it holds."""
    attempts = run.sampled_attempts
    attempts = attempts.sample(min(len(attempts), MOST_ATTEMPTS), random_state=0).sort_values("admitted")
    events = _rounds(run)
    tracks = 2
    for process, (tier, rows) in enumerate(attempts.groupby("tier", dropna=False), _SERVER + 1):
        events.append(_title(process, f"tier {tier}"))
        free: list[tuple[float, int]] = []
        for each in rows.itertuples():
            if free and free[0][0] < each.admitted:
                track = heapq.heappop(free)[1]
            else:
                tracks += 1
                track = tracks
            heapq.heappush(free, (each.ended, track))
            details = {"device": each.device, "round": each.round}
            events.append(_slice(each.outcome, process, track, each.admitted, each.ended, **details))
            moments = [each.admitted, each.downloaded, each.trained, each.ended]
            for name, start, end in zip(
                ("download", "compute", "upload"), moments, moments[1:], strict=False
            ):
                if not (np.isnan(start) or (run.deployed and np.isnan(end))):
                    events.append(_slice(name, process, track, start, float(np.fmin(end, each.ended))))
    write_atomically(path, msgspec.json.encode({"traceEvents": events}))
    return len(attempts)
