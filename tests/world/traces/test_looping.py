import json
from datetime import datetime, timedelta

import numpy as np
import pytest
from world.traces.trace_support import listed, load, write

from fedsim.clock import DAY, HOUR, SECOND
from fedsim.errors import InputError
from fedsim.scenario.world.population import FORMAT_1_TRACE_KEYS
from fedsim.world.population.availability import Replay
from fedsim.world.traces.facts import trace_facts


def dated(*intervals):
    """From hours since a midnight."""
    midnight = datetime(2025, 5, 5)
    lines = (
        f"{d},{midnight + timedelta(hours=s)},{midnight + timedelta(hours=e)}\n" for d, s, e in intervals
    )
    return "device,start,end\n" + "".join(lines)


NIGHTS = dated(*(("m", 24 * day + 23, 24 * day + 29) for day in range(3)))


def on_by_hour(recording, hours):
    times = np.arange(hours) * HOUR + HOUR // 2
    return Replay(recording.intervals, 1, 0).interval(times * 0, times)[0] <= times


def test_nights_stay_nights_in_every_loop(tmp_path):
    recording = load(tmp_path / "t.csv", NIGHTS)
    assert on_by_hour(recording, 24 * 20).tolist() == ([True] * 6 + [False] * 18) * 20
    facts = trace_facts(recording)
    assert (facts["available_share"], facts["first_moment"]) == (0.25, "2025-05-05T23:00:00")
    assert (facts["span_seconds"], facts["period_seconds"]) == (54 * 3600, 72 * 3600)


def test_the_missing_hours_repeat_the_day_before(tmp_path):
    recording = load(tmp_path / "t.csv", dated(("m", 10, 40), ("n", 12, 20), ("n", 30, 31)))
    hours = {
        name: [(s / 3600, e / 3600) for s, e in own] for name, own in listed(recording.intervals).items()
    }
    assert hours == {"m": [(0, 48)], "n": [(2, 10), (20, 21), (30, 34), (44, 45)]}
    facts = trace_facts(recording)
    assert (facts["intervals"], facts["available_seconds"]) == (3, 39 * 3600)


@pytest.mark.parametrize(
    ("text", "keys", "period", "available"),
    [
        (NIGHTS, FORMAT_1_TRACE_KEYS, 54, 18),
        (NIGHTS, {"period": "26 h"}, 26, 8),
        (NIGHTS, {"period": "7 d"}, 168, 18),
        (dated(("m", 23, 29)), {}, 6, 6),
        ("device,start_h,end_h\nm,23,29\n", {}, 29, 6),
    ],
)
def test_other_periods(tmp_path, text, keys, period, available):
    recording = load(tmp_path / "t.csv", text, **keys)
    assert recording.intervals.period == period * HOUR
    assert on_by_hour(recording, 2 * period).sum() == 2 * available


def test_a_period_without_an_interval_is_refused(read):
    with pytest.raises(InputError, match="within the period"):
        read("device,start,end\nm,100,200\n", period="1 min")


def test_a_converted_trace_loops_as_its_original(cli, tmp_path):
    original = load(tmp_path / "t.csv", dated(("m", 10, 40), ("n", 12, 20))).intervals
    cli("trace", "convert", tmp_path / "t.csv", tmp_path / "out.csv")
    converted = load(tmp_path / "copy.csv", (tmp_path / "out.csv").read_text()).intervals
    assert (listed(converted), converted.period) == (listed(original), 2 * DAY)


@pytest.mark.parametrize("zone", [(), ("--time-zone", "America/New_York")])
def test_a_model_counts_hours_by_the_clock(cli, tmp_path, zone):
    write(
        tmp_path / "t.csv", dated(("m", 19, 20), *(("m", 24 * day + 1, 24 * day + 3) for day in range(1, 40)))
    )
    cli("trace", "fit", tmp_path / "t.csv", tmp_path / "model.toml", *zone)
    hourly = json.loads(cli("trace", "inspect", tmp_path / "model.toml", "--json")[1])["share_by_hour"]
    assert np.flatnonzero(np.array(hourly) > 0.5).tolist() == [1, 2]


@pytest.mark.parametrize(("column", "unit", "seconds"), [("period", "s", 9000), ("period_ms", "ms", 9)])
def test_the_unit_of_a_period_is_reported(tmp_path, column, unit, seconds):
    recording = load(tmp_path / "trace.csv", f"device,start_ms,end_ms,{column}\na,0,3000,9000\n")
    assert recording.intervals.period == seconds * SECOND
    assert f"period from {column!r} ({unit})" in recording.reading.line()
