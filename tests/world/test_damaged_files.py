"""Whatever is done to a file, it is read into something sound, or refused with a message."""

import io
import json
import os
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedsim.errors import InputError
from fedsim.scenario.files import builtin_profiles
from fedsim.scenario.world.measurements import Capacity
from fedsim.scenario.world.profile import load_profile
from fedsim.world.network.link_logs import read_link_log
from fedsim.world.profiles.capacity_files import read_capacity
from fedsim.world.profiles.facts import tier_ranges
from fedsim.world.traces.facts import trace_facts
from fedsim.world.traces.files import read_trace

TRIALS = int(os.environ.get("FUZZ_TRIALS", 40))
PIECES = [
    *(bytes([byte]) for byte in b',;\t\n\r "-.:/[]{}0\0\xff'),
    *(
        b"1e308",
        b"-1e18",
        b"NaN",
        b"null",
        b"9" * 25,
        b"1e-300",
        b"2020-01-01",
        b"true",
        b"[]",
        b"{}",
        b"\\ud800",
    ),
]


def trace(path):
    recording = read_trace(path)
    found = recording.intervals
    assert (found.starts >= 0).all() and (found.starts < found.ends).all()
    assert (found.ends <= found.periods[found.rows]).all()
    json.dumps(trace_facts(recording), allow_nan=False)


def capacity(path):
    for column in read_capacity(Capacity(path=path)).columns.values():
        assert len(column.values) and np.isfinite(column.values).all()


def link(path):
    found = read_link_log(path).traces[""]
    assert found.finish(5, 1000) > 5 and found.mean_rate > 0


def parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"device": ["a", "b"], "start": [1.5, 2], "end": [30, 40]}), buffer)
    return buffer.getvalue()


LOG = "2020-01-30 22:00:00\twifi\n2020-01-30 22:05:00\tbattery_charged_on\n2020-01-30 22:06:00\tscreen_lock\n"
FEDSCALE = {n: {"active": [1, 70], "inactive": [50, np.float64(90)], "finish_time": 100} for n in (1, 2)}
SAMPLES = [
    (trace, "t.csv", b"device,start_s,end_s,period\na,1.5,30,100\na,50,90,100\nb,0,70,80\n"),
    (trace, "t.csv", b"device;time;available\na;1,5;1\na;30;0\nb;0;1\nb;70;0\n"),
    (
        trace,
        "t.csv",
        b"device,start,end\na,2020-01-03 10:00:00,2020-01-03T12:00:00Z\nb,14/01/2020,15 Jan 2020\n",
    ),
    (trace, "t.parquet", parquet()),
    (trace, "t.json", b'{"a": [[3600.0, 9000.0], [9001, 9001]], "b": [], "c": [[-120, 500]]}'),
    (trace, "t.json", json.dumps({"0": {"guid": "a", "messages": LOG + "2020-01-31 06:00:00\t4G"}}).encode()),
    (trace, "t.pkl", pickle.dumps(FEDSCALE, 3)),
    (trace, "t.avt", b"a\t2\t 0 3600 7200 9000\nb\t1\t 1800 9000\n"),
    (capacity, "c.csv", b"compute_ms,uplink_mbps,rtt_ms,ram\n12.5,1.25,30,2 GB\n150,20,0,4 GB\n"),
    (capacity, "c.json", b'{"a": {"up_u": 4.5, "up_sigma": 1, "AI_Score": "7 1,6"}, "b": {"up_u": 2}}'),
    (capacity, "c.json", b'{"a": 4638, "b": 212}'),
    (capacity, "c.pkl", pickle.dumps({1: {"computation": np.float64(153), "communication": 2209.6}}, 3)),
    (link, "l.up", b"0\n3\n3\n8\n20\n"),
    (link, "l.csv", b"time,throughput_mbps\n0,1.5\n1,0\n2.5,8\n"),
    (
        link,
        "l.log",
        b"1297711973 1264403 59.8 10.6 149265 1120\n1297711974 1265404 NOFIX NOFIX 131328 1001\n",
    ),
    (lambda path: tier_ranges(load_profile(str(path))), "p.toml", builtin_profiles()["iot"].read_bytes()),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("number", range(len(SAMPLES)))
def test_damage(number, tmp_path):
    check, name, original = SAMPLES[number]
    path = tmp_path / name
    draws = random.Random(number)
    path.write_bytes(original)
    check(path)
    for _ in range(TRIALS):
        content = bytearray(original)
        for _ in range(draws.randint(1, 3)):
            start = draws.randrange(len(content) + 1)
            piece = draws.choice([b"", draws.choice(PIECES), draws.choice(PIECES), draws.randbytes(1)])
            content[start : start + draws.choice([0, 1, 1, len(piece), 4, 12, 60])] = piece
        path.write_bytes(content)
        try:
            check(path)
        except InputError as error:
            assert name in str(error)
        except Exception as error:
            error.add_note(repr(bytes(content[:400])))
            raise
