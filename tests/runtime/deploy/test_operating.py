"""What an operator sees of a deployment while it runs."""

import asyncio
import json
import re
from unittest.mock import AsyncMock, Mock
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families
from runtime.deploy.in_process import Served, devices_of, local, one_round, play, stock_mosquitto
from runtime.deploy.rig import wait_for
from runtime.deploy.test_server_session import A, join, new_server_session, say
from support import ROOT

from fedsim.clock import DAY, MINUTE
from fedsim.protocol.messages import CheckIn, Envelope, Gone, Upload
from fedsim.protocol.wire import frames
from fedsim.runtime.deploy import notices
from fedsim.runtime.deploy.observed_attempts import MAX_LABELS
from fedsim.runtime.deploy.server import Server
from fedsim.runtime.learning.timing_only import TimingOnly
from fedsim.runtime.loop import run_loop
from fedsim.runtime.mqtt.access import Access
from fedsim.runtime.mqtt.brokers import free_port
from fedsim.runtime.setup import set_up


@pytest.mark.slow
def test_a_live_run_has_metrics_a_report_and_a_tracker(tmp_path, cli):
    """Three devices make one attempt each: two fill a round, and the third's is abandoned."""
    keys = {"stop.rounds": 9, "population.max_participations": 1, "report.trackers": ["tensorboard"]}
    scenario = one_round(
        2, "1 kB", keys | {"population.size": 3, "server.deadline": "6 s", "server.min_updates": 2}
    )
    folder = tmp_path / "run"
    where = {"metrics_address": "127.0.0.2", "metrics_port": free_port()}

    def samples():
        with build_opener(ProxyHandler({})).open("http://{}:{}/metrics".format(*where.values())) as response:
            families = text_string_to_metric_families(response.read().decode())
        return {
            (each.name, *each.labels.values()): each.value for family in families for each in family.samples
        }

    async def each_to_its_cap(devices):
        await asyncio.gather(*(device.run() for device in devices))

    with stock_mosquitto(tmp_path) as port, Served(scenario, folder, local(port), **where) as served:
        run_loop(each_to_its_cap(devices_of(scenario, local(port))))
        seen = wait_for(lambda: (now := samples())["fedsim_abandoned_rounds_total",] and now, "a deadline")
        status, output, _ = cli("report", folder)
        assert (status, output) == (0, f"Report of the run so far: {folder / 'report.html'}\n")
        assert "had not ended after 1 round" in (folder / "report.html").read_text()
        assert not (folder / "summary.json").exists() and not served.ending.done()
    closings = served.run.closings
    assert (seen["fedsim_round_seconds_count",], seen["fedsim_open_round_goal",]) == (2, 2)
    assert seen["fedsim_round_seconds_sum",] == pytest.approx(
        closings.ended[1] - served.server._started / 1e9
    )
    attempts = served.run.attempts
    uploads = (attempts.ended - attempts.trained).sum()
    assert [
        value for key, value in seen.items() if key[0] == "fedsim_phase_seconds_sum" and "upload" in key
    ] == [pytest.approx(uploads)]
    assert any((folder / "tensorboard").iterdir())
    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    assert set(re.findall(r"fedsim_\w+", queries)) <= {key[0] for key in seen} | {"fedsim_latest"}


@pytest.mark.slow
def test_the_runs_time_includes_the_servers_last_step(tmp_path, monkeypatch):
    async def evaluate(self, pipeline):
        await asyncio.sleep(0.5)
        return {"loss": 1.0}

    monkeypatch.setattr(TimingOnly, "evaluate", evaluate)
    scenario = one_round(1, "1 kB", {"stop.rounds": 2})
    with stock_mosquitto(tmp_path) as port, Served(scenario, tmp_path / "run", local(port)) as served:
        play(devices_of(scenario, local(port)))
    summary = served.run.summary
    assert summary["virtual_seconds"] >= served.run.attempts.ended.max() + 0.5
    assert summary["critical_path"]["server_compute"] >= 1
    assert sum(summary["critical_path"].values()) == pytest.approx(summary["virtual_seconds"])


def test_devices_cannot_make_many_labels():
    server_session = new_server_session("fedbuff")
    for number in range(50):
        say(server_session, f"{number:020}", CheckIn({"tier": str(number)}, -1))
        say(server_session, f"{number:020}", Gone())
    assert len(server_session.attempt_tracker.phases) == MAX_LABELS + 1


def test_a_long_silence_is_told_of_at_doubling_intervals(monkeypatch):
    told = []
    monkeypatch.setattr(notices.log, "warning", lambda text, minutes: told.append(minutes))
    server_session = new_server_session()
    news = notices.Notices(server_session)
    for minute in range(14):
        if minute == 10:
            say(server_session, "a" * 20, CheckIn({}, -1), now=minute * MINUTE)
        news.log_news(minute * MINUTE)
    assert told == ["1 minute", "2 minutes", "4 minutes", "8 minutes", "1 minute", "2 minutes"]


def test_updates_that_are_sent_again_and_again_are_named_in_the_summary():
    server_session = new_server_session()
    join(server_session, A)
    for _ in range(3):
        server_session.receive(A, next(frames(Envelope(A, Upload(1, 0.0), bytes(200_000)))), 0)
    server_session.stop()
    assert "Lengthen the broker's queue" in notices.deployment_notes(server_session)[-1]


@pytest.mark.parametrize(("days", "status"), [(2, "interrupted"), (8, "starved")])
def test_a_server_with_rounds_two_days_apart_waits_for_them(tmp_path, days, status):
    setup = set_up(one_round(1, "1 kB", {"server.round_interval": "2 d"}), deployed=True)
    server = Server(setup, tmp_path, Access(""), [])
    server._zero -= days * DAY
    server._started = 0
    server._interrupt = Mock(is_set=Mock(side_effect=[False, True]))
    server._connection = Mock(done=lambda: False)
    server._commit = AsyncMock()
    assert run_loop(server._until_round_closes()) == status
