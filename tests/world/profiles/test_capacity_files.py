import random

import pandas as pd
import pytest
from typer.testing import CliRunner

from fedsim.cli.main import build_app
from fedsim.errors import InputError
from fedsim.scenario.world.measurements import Capacity
from fedsim.world.profiles.capacity_files import read_capacity

FIGURES = {"compute": [1e7, 2e7], "uplink": [1e6, 2e6], "round_trip": [5e6, 6e6]}


@pytest.fixture
def read(tmp_path):
    def read(content, name="fleet.csv", **keys):
        (tmp_path / name).write_bytes(content.encode(keys.get("encoding", "utf-8")))
        columns = read_capacity(Capacity(path=tmp_path / name, **keys)).columns
        return {key: column.values.tolist() for key, column in columns.items()}

    return read


@pytest.mark.parametrize("orient", ["columns", "records", "index", "split", "table"])
def test_a_table_from_pandas(read, orient):
    frame = pd.DataFrame({"compute_ms": [10, 20], "uplink_mbps": [8, 16], "rtt_ms": [5, 6]})
    assert read(frame.to_json(orient=orient), "fleet.json") == FIGURES


@pytest.mark.parametrize("name", ["samples_per_s", "samplesPerS", "Training (examples / s)", "it/s"])
def test_a_throughput_is_not_a_time_per_example(read, name):
    with pytest.raises(InputError, match="names no clear unit"):
        read(f"{name},uplink_mbps\n200,8\n", columns={"compute": name})
    with pytest.raises(InputError, match="is not a unit of compute"):
        read("compute,uplink_mbps\n200,8\n", units={"compute": name})


@pytest.mark.parametrize("name", ["compute/ms", "per_example_ms", "ms_per_sample", "Time (ms/example)"])
def test_a_time_per_example(read, name):
    assert read(f"{name},uplink_mbps\n10,8\n", columns={"compute": name})["compute"] == [1e7]


def test_encoding(read):
    text = "Gerät;compute_ms;uplink_mbps;rtt_ms\nä;10;8;5\nö;20;16;6\n"
    assert read(text, encoding="utf-16") == FIGURES


@pytest.mark.parametrize(
    ("text", "columns", "uplinks"),
    [
        ("upload_mbps,uplink_mbps\n8,16\n", {"uplink": "uplink_mbps"}, [2e6]),
        ("compute_ms,wifi_mbps\n1,8\n", {"uplink": "wifi_mbps", "downlink": ""}, [1e6]),
        ("uplink_mbps,count\n8,1\n16,3\n", {"share": "count"}, [1e6, 2e6, 2e6, 2e6]),
        ("uplink_mbps,share\n8,25%\n16,50%\n", {"share": "share"}, [1e6] * 25 + [2e6] * 50),
        ("uplink_mbps,weight\n8,150\n16,190\n", {"share": ""}, [1e6, 2e6]),
        ("uplink_mbps,score\n8,3\n", {"compute": ""}, [1e6]),
    ],
)
def test_a_question_and_the_key_that_answers_it(read, text, columns, uplinks):
    with pytest.raises(InputError, match=f"columns = {{ {next(iter(columns))} = "):
        read(text)
    assert read(text, columns=columns)["uplink"] == uplinks


def test_other_columns_other_names_and_another_order_give_the_same_figures_or_a_question(read):
    spellings = [
        (("compute_ms", "Training (ms/example)", "trainMs"), (10, 20)),
        (("uplink_mbps", "Upload Speed (Mbit/s)", "UL_Mbps", "tx_mbps"), (8, 16)),
        (("rtt_ms", "Ping (ms)", "round_trip_ms"), (5, 6)),
    ]
    extras = (
        "model",
        "score",
        "latency_ms",
        "upload_bytes",
        "up_time_s",
        "uplink_std_mbps",
        "ping_s",
        "count",
    )
    extras += ("train_loss", "memory_bandwidth_GBps", "speed", "gflops")
    draws = random.Random(0)
    outcomes = set()
    for _ in range(150):
        columns = [(draws.choice(names), *cells) for names, cells in spellings]
        columns += [(name, 70, 90) for name in draws.sample(extras, draws.randint(0, 3))]
        draws.shuffle(columns)
        text = "\n".join(",".join(map(str, row)) for row in zip(*columns, strict=True))
        try:
            figures = read(text)
        except InputError:
            outcomes.add("asked")
        else:
            outcomes.add("read")
            assert figures == FIGURES, text
    assert outcomes == {"asked", "read"}


@pytest.mark.parametrize(
    ("text", "options", "shown"),
    [
        (
            "model,tx\np,800\nq,1600\n",
            "--set columns.uplink=tx --set units.uplink=kbit/s",
            ["uplink from 'tx' (kbit/s)", "columns left: 'model'", "\n  1.6 Mbit/s\n"],
        ),
        (
            "time,speed,DL_bitrate\n0,40,800\n2,40,1600\n",
            "--link downlink --set unit=kbit/s",
            [
                "rate from 'DL_bitrate' (kbit/s)",
                "columns left: 'speed'",
                "2 s   4 s    1.6 Mbit/s",
                "1.2 Mbit/s over 4 s",
            ],
        ),
    ],
)
def test_the_command_shows_what_was_read(text, options, shown, tmp_path):
    (tmp_path / "file.csv").write_text(text)
    output = (
        CliRunner().invoke(build_app(), ["profiles", str(tmp_path / "file.csv"), *options.split()]).output
    )
    assert [part for part in shown if part not in output] == []
