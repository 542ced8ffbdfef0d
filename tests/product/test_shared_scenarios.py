"""Each scenario states its right answer in its first lines."""

import json

import pandas as pd
import pytest
from support import SHARED, command, needs_shared

pytestmark = needs_shared
SCENARIOS = SHARED / "scenarios"


@pytest.mark.parametrize(
    ("name", "seconds", "bottleneck"), [("one-upload", 1, "upload"), ("shared-link", 80, "server_ingress")]
)
def test_transfer_times(simulate, name, seconds, bottleneck):
    summary = simulate(SCENARIOS / f"{name}.toml").summary
    assert summary["virtual_seconds"] == pytest.approx(seconds, rel=0.01)
    assert summary["bottleneck"] == bottleneck


def test_fair_shares(simulate):
    attempts = simulate(SCENARIOS / "fair-shares.toml").attempts
    slow, fast = (attempts[attempts.tier == tier].ended for tier in ("slow", "fast"))
    assert slow.tolist() == pytest.approx([20] * len(slow), rel=0.01)
    assert fast.tolist() == pytest.approx([8 * len(fast) / (100 - 0.4 * len(slow))] * len(fast), rel=0.01)


def test_biased(simulate):
    run = simulate(SCENARIOS / "biased.toml")
    assert (run.attempts.tier == "eager").mean() == pytest.approx(0.75, abs=0.015)
    assert (run.attempts.outcome == "dropped").mean() == pytest.approx(0.1, abs=0.01)
    assert run.summary["once_share"] > 0.97


def test_join_once(simulate):
    assert simulate(SCENARIOS / "join-once.toml").summary["once_share"] == pytest.approx(0.582, abs=0.015)


def test_replay(simulate):
    run = simulate(SCENARIOS / "replay.toml")
    intervals = {}
    trace = pd.read_csv(SHARED / "data/availability/flash-charging-2020-300/intervals.csv")
    for device, start, end in trace.sort_values("start_s").itertuples(index=False):
        own = intervals.setdefault(str(device), [])
        own.append((own.pop()[0] if own and own[-1][1] == start else start, end))
    assert {"aggregated", "unavailable"} <= set(run.attempts.outcome)
    for attempt in run.attempts.itertuples():
        (end,) = (end for start, end in intervals[attempt.trace_device] if start <= attempt.checked_in < end)
        assert attempt.ended == end if attempt.outcome == "unavailable" else attempt.ended <= end


@pytest.mark.slow
def test_starved(tmp_path, preloaded):
    assert command("run", SCENARIOS / "starved.toml", "--out", tmp_path).returncode == 3
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "starved"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least", "most"), [("fedavg-iid", 40, 90), ("fedavg-shards", 180, 670)])
def test_rounds_to_97_percent(simulate, name, least, most):
    summary = simulate(SCENARIOS / f"{name}.toml").summary
    assert summary["accuracy"] >= 0.97
    assert least <= summary["rounds"] <= most


@pytest.mark.slow
def test_million_is_the_same_on_every_broker(simulate):
    summaries = [
        simulate(SCENARIOS / "million.toml", {"run.broker": broker}).summary
        for broker in ("memory", "mosquitto", "embedded")
    ]
    assert summaries[0]["accuracy"] > 0.85
    assert summaries[0]["once_share"] > 0.9
    for key in ("model_sha256", "virtual_seconds", "bytes_up", "bytes_down"):
        assert len({summary[key] for summary in summaries}) == 1
