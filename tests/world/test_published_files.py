"""The public traces and tables give the figures that were computed from them independently."""

import json

import numpy as np
import pytest
from support import SHARED, TIMING, needs_shared, write_profile

from fedsim.clock import DAY, SECOND
from fedsim.scenario.world.measurements import Capacity
from fedsim.world.network.link_logs import read_link_log
from fedsim.world.population.availability import Replay
from fedsim.world.profiles.capacity_files import read_capacity, scores_by_phone_name
from fedsim.world.traces.facts import share_by_hour, trace_facts
from fedsim.world.traces.files import encode_trace, read_trace
from fedsim.world.traces.model import fit_model, synthesise

pytestmark = needs_shared
DATA = SHARED / "data"
FLASH = DATA / "availability/flash-charging-2020-300"
FEDSCALE = DATA / "availability/fedscale-first100/filtered_dict_availabilities.pkl"
LINKS = sorted(path for path in DATA.glob("bandwidth/[hm]*/*") if path.name != "SOURCE.md")
CAPACITIES = sorted(
    [*DATA.glob("capacity/*/*.json"), *DATA.glob("capacity/*/*.pkl"), *DATA.glob("bandwidth/*/*.json")]
)


def devices_on(trace, *seconds):
    replay = Replay(trace, len(trace.names), 0)
    devices = np.arange(len(trace.names))
    return [(replay.interval(devices, devices * 0 + t * SECOND)[0] <= t * SECOND).sum() for t in seconds]


@pytest.mark.parametrize("name", ["intervals.csv", "events.csv"])
def test_flash(name):
    recording = read_trace(FLASH / name)
    facts = trace_facts(recording)
    trace = recording.intervals
    keys = ("devices", "intervals_read", "intervals", "available_seconds", "span_seconds")
    assert [facts[key] for key in keys] == [297, 6742, 5992, 22_783_610, 535_591]
    assert recording.median_read == pytest.approx(614, abs=0.5)
    assert facts["available_share"] == pytest.approx(0.1432, abs=5e-5)
    hourly = share_by_hour(trace, origin=18 * 3600)
    assert (hourly.argmax(), hourly.argmin()) == (3, 20)
    assert (hourly.max(), hourly.min()) == pytest.approx((0.1941, 0.1058), abs=5e-5)
    assert devices_on(trace, 3600, 36_000, 86_400, 200_000) == [32, 68, 62, 73]


@pytest.mark.parametrize("converted", [False, True])
def test_fedscale_devices_loop_on_their_own_periods(converted, tmp_path):
    recording = read_trace(FEDSCALE)
    assert recording.intervals_read == 6306
    if converted:
        (tmp_path / "t.csv").write_bytes(encode_trace(recording.intervals, ".csv"))
        recording = read_trace(tmp_path / "t.csv")
    facts = trace_facts(recording)
    keys = ("devices", "intervals", "available_seconds", "peak_hour", "trough_hour")
    assert [facts[key] for key in keys] == [100, 5709, 44_289_181, 8, 23]
    shares = facts["available_share"], facts["share_by_hour"][8], facts["share_by_hour"][23]
    assert shares == pytest.approx((0.7456, 0.7935, 0.6091), abs=5e-5)
    assert devices_on(recording.intervals, 0, 36_000, 86_400, 1_000_000) == [44, 76, 70, 87]


@pytest.mark.parametrize("path", [FLASH / "intervals.csv", FEDSCALE])
def test_a_fitted_model_keeps_the_share_and_the_daily_shape(path):
    real = read_trace(path).intervals
    drawn = synthesise(fit_model(real))
    assert drawn.shares().mean() == pytest.approx(real.shares().mean(), rel=0.03)
    assert share_by_hour(drawn) == pytest.approx(share_by_hour(real), rel=0.12)
    assert drawn.shares().std() == pytest.approx(real.shares().std(), rel=0.2)
    per_day = [len(trace.rows) / (trace.periods / DAY).sum() for trace in (drawn, real)]
    assert per_day[0] == pytest.approx(per_day[1], rel=0.1)


def four_figures(values):
    return pytest.approx([values.min(), np.median(values), values.mean(), values.max()], abs=0.06)


def test_capacities():
    def columns(path):
        return read_capacity(Capacity(path=DATA / path)).columns

    fedscale = columns("capacity/fedscale-first100/filtered_dict.pkl")
    assert four_figures(fedscale["compute"].values / 3e6) == [15, 46.5, 85.96, 199]
    assert four_figures(fedscale["uplink"].values / 125) == [1016.9, 5387.5, 13_407.9, 115_252.4]
    flash = columns("bandwidth/flash-wifi-speeds/speed_distri.json")
    assert four_figures(flash["downlink"].values / 1024) == [2370.2, 4317.6, 5854.1, 17_332.7]
    assert four_figures(flash["uplink"].values / 1000) == [431.0, 3285.7, 3665.3, 6635.4]
    scores = (columns("capacity/ai-benchmark/benchmark2score.json")["compute"].values / 2e9) ** 2 * 4638
    assert [len(scores), scores.min(), np.median(scores), scores.max()] == pytest.approx(
        [307, 212, 4638, 76_206]
    )
    raw = columns("capacity/ai-benchmark/raw_ai_benchmark_list.json")
    assert (len(raw["compute"].values), raw["memory"].values[0]) == (333, 8e9)
    assert raw["compute"].values[0] == pytest.approx(2e9 * (76_206 / 4638) ** 0.5)
    names = DATA / "capacity/ai-benchmark/real2benchmark.json"
    assert len(scores_by_phone_name(names, json.loads(names.read_text()))) == 160
    assert len(columns(names)["compute"].values) == 160


@pytest.mark.parametrize(
    ("name", "period", "rate", "megabyte"),
    [
        ("ATT-LTE-driving-2016.down", 120_002, 4.560, 307),
        ("ATT-LTE-driving-2016.up", 120_002, 1.910, 1778),
        ("TMobile-UMTS-driving.down", 928_424, 2.020, 3390),
        ("TMobile-UMTS-driving.up", 931_233, 0.943, 6889),
        ("Verizon-EVDO-driving.down", 1_062_016, 0.521, 47_847),
        ("Verizon-EVDO-driving.up", 1_064_718, 0.843, 8671),
        ("Verizon-LTE-short.down", 140_000, 5.028, 573),
        ("Verizon-LTE-short.up", 140_000, 5.946, 884),
    ],
)
def test_mahimahi(name, period, rate, megabyte):
    trace = read_link_log(DATA / "bandwidth/mahimahi" / name).traces[""]
    assert (trace.period, round(trace.mean_rate * 8e-6, 3)) == (period * 10**6, rate)
    assert megabyte - 1 < trace.finish(0, 1e6) / 1e6 <= megabyte


def test_hsdpa():
    traces = [read_link_log(path).traces[""] for path in LINKS if path.suffix == ".log"]
    rates = [2.582, 2.540, 1.650, 1.420, 1.172, 1.448, 0.571, 0.887, 0.660, 0.750]
    assert [round(trace.mean_rate * 8e-6, 3) for trace in traces] == rates
    assert (traces[0].period, traces[-1].period) == (495_669 * 10**6, 1_428_380 * 10**6)


def integrate(path, start, size):
    """Seconds, straight from the file's lines."""
    rows = [line.split() for line in path.read_text().splitlines()]
    if path.suffix == ".log":
        sizes, lengths = np.tile(np.array([row[4:] for row in rows], float).T, 3)
        times = np.r_[0, lengths.cumsum()] / 1000
        totals = np.r_[0, sizes.cumsum()]
        return np.interp(np.interp(start, times, totals) + size, totals, times) - start
    times = np.array(rows, float).ravel() / 1000
    times = np.r_[times, times + times[-1]]
    return times[times > start][int(size // 1500)] - start


@pytest.mark.slow
@pytest.mark.parametrize("ingress", [None, "10 Gbit/s"])
@pytest.mark.parametrize("path", LINKS, ids=lambda path: path.name[:40])
def test_an_upload_takes_as_long_as_the_trace_says(path, ingress, simulate, tmp_path):
    profile = write_profile(tmp_path, {"uplink": {"trace": str(path), "offset": "30 s"}})
    changes = {"population": {"size": 1, "profile": profile}, "server.cohort": 1, "task.model.bytes": "5 MB"}
    run = simulate(TIMING, changes | {"network.server_ingress": ingress, "stop.rounds": 4})
    period = read_link_log(path).traces[""].period / SECOND
    assert len(run.attempts) == 4
    for attempt in run.attempts.itertuples():
        expected = integrate(path, (attempt.trained + 30) % period, 5e6)
        assert attempt.ended - attempt.trained == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "path"),
    [
        *(("profile", path) for path in CAPACITIES),
        *(("availability", p) for p in (FEDSCALE, FLASH / "events.csv")),
    ],
)
def test_every_file_drives_a_run(key, path, simulate):
    summary = simulate(TIMING, {f"population.{key}": str(path)}).summary
    assert (summary["status"], summary["rounds"]) == ("finished", 3)
    assert any(path.name in note for note in summary["notes"])
