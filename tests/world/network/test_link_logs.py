import json
import random

import pytest
from support import TIMING, write_profile

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.scenario.world.measurements import TracedLink
from fedsim.world.network.link_logs import read_link_log


@pytest.fixture
def read(tmp_path):
    def read(content, direction="uplink", **keys):
        path = tmp_path / "link.csv"
        path.write_bytes(content.encode(keys.get("encoding", "utf-8")))
        return read_link_log(path, TracedLink(trace=path, **keys), direction)

    return read


def megabits(log):
    return [round(trace.mean_rate * 8e-6, 6) for trace in log.traces.values()]


def seconds(log):
    return [trace.period / SECOND for trace in log.traces.values()]


DRIVE = "Timestamp,Speed,NetworkMode,DL_bitrate,UL_bitrate\n" + "".join(
    f"2019.12.14_10.16.{second:02},{50 + second},LTE,30000,200\n" for second in range(4)
)


def test_a_vehicles_speed_is_no_rate(read):
    assert megabits(read(DRIVE, "downlink", unit="kbit/s")) == [30]
    log = read(DRIVE, unit="kbit/s")
    assert (megabits(log), seconds(log)) == ([0.2], [4])
    assert "time from 'Timestamp', rate from 'UL_bitrate' (kbit/s)" in log.reading.line()
    assert log.reading.left == ["Speed", "NetworkMode", "DL_bitrate"]


def test_two_drives_are_joined_back_to_back(read):
    rows = [
        f"2022-07-{day} 08:00:0{second} EDT,{rate}"
        for day in (11, 13)
        for second, rate in enumerate((9, 9, 0))
    ]
    text = "\n".join(["time,throughput_mbps", *rows])
    log = read(text)
    assert (megabits(log), seconds(log)) == ([6], [6])
    assert "cut out 1 pause" in log.reading.notes[0]
    assert seconds(read(text, max_gap="2 d")) == [2 * 86_400 + 3]


def test_a_log_of_changes_keeps_its_long_steps(read):
    assert seconds(read("time,rate_mbps\n0,1\n1,2\n2,3\n7200,4\n")) == [7201]


def test_local_times_keep_their_steps_when_the_clock_changes(read):
    text = "time,rate_mbps\n2024-03-31 01:30,1\n2024-03-31 03:00,2\n2024-03-31 03:30,3\n"
    log = read(text, time_zone="Europe/Berlin")
    assert (megabits(log), seconds(log)) == ([2], [5400])


@pytest.mark.parametrize("device", ["device", "Client ID", "IMEI"])
def test_each_device_has_a_trace(read, device):
    log = read(f"{device},time,throughput_kbps\nq,0,7000\np,0,2000\nq,1,7000\np,1,4000\n")
    assert dict(zip(log.traces, megabits(log), strict=True)) == {"p": 3, "q": 7}


def test_a_runs_devices_take_the_traces_of_a_log_in_turn(simulate, tmp_path):
    (tmp_path / "link.csv").write_text("device,time,rate_MBps\np,0,1\np,1,1\nq,0,4\nq,1,4\n")
    table = {"size": 2, "profile": write_profile(tmp_path, {"uplink": "link.csv"})}
    changes = {"population": table, "server.cohort": 2, "task.model.bytes": "1 MB", "stop.rounds": 1}
    run = simulate(TIMING, changes)
    assert sorted(run.attempts.ended - run.attempts.trained) == pytest.approx([0.25, 1], rel=0.01)
    assert any("a log of 2 devices" in note and "'rate_MBps' (MB/s)" in note for note in run.summary["notes"])


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("time_s,upload_mbps,download_mbps\n0,2,5\n1,2,5\n", {}),
        ("Date;Time;Download (Mbit/s);Upload (Mbit/s)\n14.03.2024;10:00;5;2,0\n14.03.2024;10:05;5;2\n", {}),
        ("time,down,up\n0,5 Mbps,2000 kbit/s\n1,5 Mbps,2 Mbit/s\n", {}),
        ("time,Up (Mbits/sec),down\n0,2,5 Mbits/s\n1,2,625 KBytes/sec\n", {}),
        ("time,direction,rate_mbps\n0,DL,5\n0,UL,2\n1,DL,5\n1,UL,2\n", {}),
        ("time,up,down,unit\n0,2,5,Mbit/s\n1,2000,5000,kbit/s\n", {}),
        ("time,upload_bytes,upload,download\n0,9,2,5\n1,9,2,5\n", {"unit": "Mbit/s"}),
        (
            "zeit,rückweg,hinweg\n0,5,2\n1,5,2\n",
            {
                "unit": "Mbit/s",
                "encoding": "cp1252",
                "columns": {"time": "zeit", "uplink": "hinweg", "downlink": "rückweg"},
            },
        ),
        ("\n".join(json.dumps({"ts": t, "rates": {"up_mbps": 2, "down_mbps": 5}}) for t in (0, 1)), {}),
    ],
)
def test_each_direction_takes_its_own_rate(read, text, keys):
    assert [megabits(read(text, direction, **keys)) for direction in ("uplink", "downlink")] == [[2], [5]]


def test_rates_of_one_moment_are_averaged(read):
    log = read("time,rate_mbps\n0,1\n0,3\n1,5\n1,7\n")
    assert megabits(log) == [4] and "mean of rates with the same time" in log.reading.notes[0]


@pytest.mark.parametrize(
    ("text", "question", "columns", "answer"),
    [
        (
            "time,throughput_mbps,bandwidth_mbps\n0,1,2\n1,1,2\n",
            "any of the columns",
            {"rate": "bandwidth_mbps"},
            [2],
        ),
        ("time,timestamp,rate_mbps\n5,0,1\n9,1,3\n", "any of the columns", {"time": "timestamp"}, [2]),
        ("time,speed,wifi_mbps\n0,40,1\n1,50,3\n", "no uplink rate", {"rate": "wifi_mbps"}, [2]),
        ("time,download_mbps,rssi\n0,1,7\n1,3,7\n", "no uplink rate", {"rate": "download_mbps"}, [2]),
        ("time,rate_mbps,modem\n0,1,p\n1,1,p\n0,3,q\n1,3,q\n", "'modem'", {"device": "modem"}, [1, 3]),
        ("time,rate_mbps,id\n0,1,p\n1,3,q\n2,1,p\n3,3,q\n", "'id'", {"device": ""}, [2]),
        ("time,millis,rate_mbps\n0,0,1\n1,500,3\n", "a part of the time", {"time": "time"}, [2]),
        ("1 2 3 4 0 1\n1 2 3 4 1 3\n", "expected a Mahimahi", {"time": "5", "rate": "6"}, [3]),
    ],
)
def test_a_question_and_the_key_that_answers_it(read, text, question, columns, answer):
    with pytest.raises(InputError, match=f"{question}.*columns = "):
        read(text)
    assert megabits(read(text, columns=columns)) == answer


def test_other_columns_other_names_and_another_order_give_the_same_traces_or_a_question(read):
    """The file has two devices, both directions, and columns that mean nothing to a link."""
    spellings = {
        "time": ("time", "Timestamp", "t", "Time (s)", "when"),
        "uplink": ("uplink_mbps", "Upload (Mbit/s)", "UL_bitrate_Mbps", "tx_mbps", "sent"),
        "downlink": ("downlink_mbps", "DL (Mbps)", "rx_mbps"),
        "device": ("device", "Phone", "node_id", "id", "modem"),
    }
    extras = ("speed", "rssi", "loss_rate", "upload_bytes", "upload_time_ms", "max_up_mbps", "row", "cell")
    extras += ("uplink_kbps", "ul_snr", "date", "ms", "type", "name")
    draws = random.Random(0)
    outcomes = set()
    for _ in range(150):
        values = {
            "time": [0, 1, 2, 3] * 2,
            "uplink": [1, 2, 3, 6, 5, 5, 9, 9],
            "downlink": [20] * 8,
            "device": list("ppppqqqq"),
        }
        columns = [(draws.choice(spellings[role]), cells) for role, cells in values.items()]
        known = [name for name, _ in columns]
        for name in draws.sample(extras, draws.randint(0, 3)):
            # Such a column would be the only one to claim the role, and no reader could know better.
            if not (name == "uplink_kbps" and known[1] == "sent"):
                columns.append((name, draws.sample(range(100, 200), 8)))
        draws.shuffle(columns)
        rows = [[name for name, _ in columns], *zip(*(cells for _, cells in columns), strict=True)]
        text = "\n".join(",".join(map(str, row)) for row in rows)
        try:
            log = read(text)
        except InputError:
            outcomes.add("asked")
        else:
            outcomes.add("read")
            assert (megabits(log), seconds(log)) == ([3, 7], [4, 4]), text
    assert outcomes == {"asked", "read"}
