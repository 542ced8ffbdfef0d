import json
import os
import pickle
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner
from world.traces.trace_support import listed, load

from fedsim.cli.main import build_app
from fedsim.errors import InputError
from fedsim.world.traces.facts import trace_facts
from fedsim.world.traces.files import encode_trace, read_trace
from fedsim.world.traces.intervals import Intervals

CLEAN = {"a": [(0, 3600), (7200, 9000)], "b": [(1800, 9000)]}
ROWS = [(name, *pair) for name, pairs in CLEAN.items() for pair in pairs]
EPOCH = 1_579_000_000


def table(header, as_text):
    return header + "\n" + "".join(f"{name},{as_text(start)},{as_text(end)}\n" for name, start, end in ROWS)


def dated(form, day=14):
    return lambda t: datetime(2020, 1, day, 11 + t // 3600, t % 3600 // 60).strftime(form)


@pytest.mark.parametrize(
    ("header", "as_text", "options"),
    [
        ("device,start,end", str, {}),
        ("", str, {}),
        ("Client ID,Start Time (ms),End Time (ms)", lambda t: t * 1000, {}),
        ("deviceId,startMs,endMs", lambda t: t * 1000, {}),
        ("device,start,end\n,min,min", lambda t: t / 60, {}),
        (
            "who,x,y",
            lambda t: t / 3600,
            {"columns": {"device": "who", "start": "X", "end": "y"}, "time_unit": "h"},
        ),
        *(("device,start,end", lambda t, k=k: (EPOCH + t) * k, {}) for k in (1, 10**3, 10**6, 10**9)),
        ("device,start,end", lambda t: 43_833.25 + t / 86_400, {"time_unit": "d"}),
        ("device,start,end", dated("%d/%m/%Y %H:%M", day=3), {"day_first": True}),
        *(
            ("device,start,end", dated(form), {})
            for form in (
                *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%dT%H:%M:%S.000+05:30", "%Y/%m/%d %H:%M"),
                *(
                    "%d/%m/%Y %H:%M",
                    "%m/%d/%y %I:%M %p",
                    "%d.%m.%Y %H:%M:%S",
                    "%d %b %Y %H:%M",
                    '"%B %d, %Y %H:%M"',
                ),
            )
        ),
    ],
)
def test_times_however_they_are_spelled(read, header, as_text, options):
    assert read(table(header, as_text), **options)[0] == CLEAN


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.avt", "a\t2\t 0 3600 7200 9000\nb 1\t1800  9000\n"),
        ("t.JSON", json.dumps(CLEAN)),
        ("t.json", json.dumps([{"device": d, "start": s, "end": e} for d, s, e in ROWS])),
        ("t.csv", "device,start,duration_min\na,0,60\na,7200,30\nb,1800,120\n"),
        ("t.tsv", "time\tuser\tstate\n0\ta\tON\n1800\tb\ton\n3600\ta\toff\n7200\ta\ton\n9000\ta\toff\n"),
        *(
            (
                "client_behave_trace" if protocol > 1 else "t.pkl",
                pickle.dumps(
                    {
                        "a": {"active": [np.float64(0), 7200], "inactive": [np.int64(3600), 9000]},
                        "b": {"active": [1800], "inactive": [np.float32(9000)], "finish_time": 9000},
                    },
                    protocol,
                ),
            )
            for protocol in (0, 2, 3, 5)
        ),
    ],
)
def test_formats(read, name, content):
    assert read(content, name)[0] == CLEAN


def test_parquet_with_timestamps(tmp_path):
    names, *times = zip(*ROWS, strict=True)
    starts, ends = (pa.array(np.array(each) + EPOCH).cast(pa.timestamp("s", "Asia/Tokyo")) for each in times)
    devices = pa.array(names).dictionary_encode()
    pq.write_table(pa.table({"device": devices, "start": starts, "end": ends}), tmp_path / "t.parquet")
    recording = read_trace(tmp_path / "t.parquet")
    assert (listed(recording.intervals), recording.origin) == (CLEAN, EPOCH)


def test_dirt_is_handled_and_counted(read):
    dirt = "a,100,200\nc,5,5\nb,9,3\nb,-4e8,-399999000\nb,oops,7\na,-50,10\nb,8000,\n"
    found, notes = read(table("device,start,end", str) + dirt)
    assert found == CLEAN | {"c": []}
    for note in (
        "left out 1 unreadable record, such as 'oops' in column 'start' of data row 8",
        *("1 interval with a time far from all", "1 interval with the end before", "1 interval of no length"),
        *(
            "1 interval had no end",
            "cut 1 interval at time 0",
            "joined 3 intervals",
            "1 device with no available",
        ),
    ):
        assert note in notes


def test_dirty_events(read):
    rows = "a,9000,0 a,7200,1 a,0,1 a,60,1 a,600,1 a,600,0 a,3600,0 b,1800,1 b,900000000,0 c,5,0"
    found, notes = read("device,time,available\n" + rows.replace(" ", "\n"))
    assert found == CLEAN | {"c": []}
    for note in (
        "1 event with a time far",
        "events of 1 device",
        "1 event that repeated",
        "1 log ended while on",
    ):
        assert note in notes


def test_events_of_one_second_keep_the_order_of_a_sorted_file(read):
    rows = "device,time,available a,0,1 a,5,0 a,5,1 a,9,0 b,0,1 b,5,1 b,5,0"
    assert read(rows.replace(" ", "\n"))[0] == {"a": [(0, 9)], "b": [(0, 5)]}


LOG = [
    *(("22:00", "WiFi"), ("22:05", "battery_charged_on"), ("22:06", "screen_lock"), ("22:30", "80.0%")),
    *(("22:40", "4G"), ("22:50", "wifi"), ("23:00", "screen_unlock"), ("23:10", "screen_off")),
]


@pytest.mark.parametrize("line", ["2020-01-30 {}:00 \t{}\n", "2020-01-30 {}:00{}\0"])
@pytest.mark.parametrize(
    ("rule", "minutes"),
    [
        ("charging unmetered idle", [(6, 40), (50, 60)]),
        ("charging", [(5, 70)]),
        ("unmetered", [(0, 40), (50, 70)]),
        ("charging,idle", [(6, 60)]),
    ],
)
def test_a_state_log_under_each_rule(read, line, rule, minutes):
    messages = "".join(line.format(*entry) for entry in LOG)
    messages += "1970-01-01 00:00:00\tscreen_on\n2020-02-30 10:00:00\twifi\n2020-01-30 22:07:00\thiccup\n"
    found, notes = read(json.dumps({"0": {"guid": "a1", "messages": messages}}), "t.json", eligible=rule)
    assert found == {"a1": [(60 * start, 60 * end) for start, end in minutes]}
    assert "2 unreadable records" in notes and "1 message with a time far" in notes


@pytest.mark.parametrize(("zone", "began"), [(None, "22:00"), ("Asia/Shanghai", "14:00")])
def test_a_state_log_keeps_its_hours_in_the_users_zone(tmp_path, zone, began):
    messages = "2020-01-30 22:00:00\tbattery_charged_on\n2020-01-30 23:00:00\tbattery_charged_off\n"
    content = json.dumps({"0": {"guid": "a1", "messages": messages}})
    facts = trace_facts(load(tmp_path / "t.json", content, eligible=["charging"], time_zone=zone))
    assert (facts["peak_hour"], facts["available_seconds"]) == (22, 3600)
    assert facts["first_moment"] == f"2020-01-30T{began}:00"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            table("device,start,end", dated("%d/%m/%Y %H:%M", day=3)),
            "'03/01/2020 11:00'.* ambiguous.*day_first",
        ),
        ("device,start,end\na,13/01/2020,01/14/2020\n", "has the day first, but .* has the month first"),
        ("device,start,end\na,43833.25,43833.5\n", "serial date"),
        ("device,start,end\na,22:00,23:00\n", "most records cannot be read, such as '22:00'"),
        ("device,start_s,end_ms\na,1,2000\n", "different units"),
        ("who,x,y\na,1,2\n", "expected the columns"),
        ("device,start,end\na,1,1\n", "no device is ever available"),
        ("device,start,end\na,0014-11-18 15:40:26,0014-11-18 17:11:04\n", "centuries from now"),
        ("device,start,end\na,0,5e8\n", "more than ten years"),
        ('{"a": [[1, 2]],}', "not valid JSON.*line 1 column 16"),
    ],
)
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_pickle_cannot_run_code(read, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for payload in (Call(), np.array([Call()], object)):
        with pytest.raises(InputError, match="only plain containers and numpy numbers"):
            read(pickle.dumps({1: payload}), "t.pkl")
    assert not (tmp_path / "made").exists()


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20), st.integers(1, 8)), min_size=1), st.booleans()
)
def test_joining_keeps_the_time_covered(records, in_microseconds):
    rows, starts, lengths = np.array(records).T
    unit = 1000 if in_microseconds else 1
    trace = Intervals.joined(list("abc"), rows, starts * unit, (starts + lengths) * unit)
    joined = zip(trace.rows, trace.starts // unit, trace.ends // unit, strict=True)
    covered = [(row, time) for row, start, end in joined for time in range(start, end)]
    assert covered == sorted(
        {(row, start + step) for row, start, length in records for step in range(length)}
    )
    assert ((np.diff(trace.rows) > 0) | (trace.starts[1:] > trace.ends[:-1])).all()


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_converting_loses_nothing(read, suffix, tmp_path):
    original = {"=1+1": [(0.000001, 2.5)], 'a,"b"': [(1, 7)], "007": [(3, 4)], "idle": [], "-3": [(0, 1)]}
    read(json.dumps(original), "t.json")
    encoded = bytes(encode_trace(read_trace(tmp_path / "t.json").intervals, suffix))
    assert read(encoded, f"out{suffix}")[0] == original
    assert suffix == ".parquet" or b"'=1+1" in encoded


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nights = "".join(f"{d},{24 * n + 22},{24 * n + 30}\n" for d in "abc" for n in range(-1, 6))
    (tmp_path / "in.csv").write_text("who,start,end\n" + nights + "a,142,144\n")
    app = build_app()
    options = "--set columns.device=who --set time_unit=h"

    def fedsim(words):
        return CliRunner().invoke(app, words.split(), catch_exceptions=False).stdout

    fedsim(f"trace convert in.csv out.parquet {options}")
    facts = json.loads(fedsim("trace inspect out.parquet --json"))
    assert (facts["devices"], facts["intervals"], facts["available_share"]) == (
        3,
        21,
        pytest.approx(54 / 150),
    )
    assert "36.00% of the time" in fedsim(f"trace inspect in.csv {options} --figure plot.svg")
    assert "length of an interval" in (tmp_path / "plot.svg").read_text()
    fedsim("trace fit out.parquet model.toml")
    hourly = json.loads(fedsim("trace inspect model.toml --json"))["share_by_hour"]
    assert hourly == pytest.approx([1] * 6 + [0] * 16 + [1] * 2, abs=0.01)
    with pytest.raises(InputError, match="is the input"):
        fedsim("trace convert in.csv in.csv")
    assert "nb-iot" in fedsim("profiles")
    assert "measured: FLASH" in fedsim("profiles phones --figure phones.svg")


def test_a_service_that_is_always_connected_is_named(cli, tmp_path):
    rows = [f"d{number},{number},{number + 10}" for number in range(30)] + ["backend,0,1000"]
    (tmp_path / "t.csv").write_text("\n".join(["device,start_s,end_s", *rows]))
    shown = " ".join(cli("trace", "inspect", tmp_path / "t.csv")[1].split())
    assert "'backend': nearly always available, with 77% of all" in shown
