"""Radio states, batteries, data caps, wakings and memory, against closed forms."""

from functools import partial

import numpy as np
import pytest
import torch
from support import DIGITS, TIMING, write_profile
from torch.profiler import profile

import fedsim
from fedsim.learning.models.own_model import unfused
from fedsim.results.analysis.devices.answer import device_answer
from fedsim.results.analysis.devices.day import write_device_day
from fedsim.runtime.device_costs import device_costs
from fedsim.runtime.setup import set_up
from fedsim.runtime.sim.check_ins import CheckInScheduler
from fedsim.scenario.files import builtin_profiles
from fedsim.scenario.load import load_scenario
from fedsim.scenario.world.profile import load_profile

DAY = 86_400
# An attempt receives for 1 s, trains for 20 s and sends for 2 s. These are its joules, and a refusal's.
METER = {
    "downlink": "100 kB/s",
    "uplink": "50 kB/s",
    "compute": "1 s/example",
    "duty_cycle": {"every": "6 h", "check_in": "on_wake"},
    "compute_power": "100 mW",
    "send_power": "2 W",
    "receive_power": "1 W",
    "tail_power": "50 mW",
    "radio_tail": "10 s",
    "wake_energy": "500 mJ",
}
ATTEMPT = 1.06 * (1 * 1 + 2 * 2) - 0.06 * 3 * 0.05 + 20 * 0.1 + 2 * (0.5 + 10 * 0.05)
REFUSAL = 0.5 + 10 * 0.05 + 0.01


@pytest.fixture
def fleet(simulate, tmp_path):
    """Of 1,000 meters, a hundred take part each day."""

    def run(tier, days, **keys):
        population = {"size": 1000, "profile": write_profile(tmp_path, METER | tier)}
        usual = {
            "population": population,
            "server.round_interval": "144 min",
            "stop": {"virtual_time": f"{days} d"},
        }
        run = simulate(TIMING, usual | {key.replace("__", "."): value for key, value in keys.items()})
        setup = set_up(run.scenario)
        write_device_day(run, setup.population, setup.workload, partial(device_costs, setup))
        return run

    return run


def billed(attempts):
    return attempts[["bytes_up", "bytes_down", "header_bytes_up", "header_bytes_down"]].sum(axis=1)


def test_each_state_of_the_radio_has_its_own_power(fleet):
    attempts = fleet({}, 1).attempts
    assert (attempts.joules_compute + attempts.joules_radio).tolist() == pytest.approx(
        [ATTEMPT] * 100, rel=0.03
    )


def test_a_sleeping_device_checks_in_once_at_each_waking(fleet):
    run = fleet({}, 10)
    assert run.summary["attempts"] + run.summary["turned_away"]["check_ins"] == pytest.approx(
        40_000, rel=0.01
    )
    gaps = run.attempts.groupby("device").checked_in.diff().dropna()
    assert np.allclose(gaps / (DAY / 4), (gaps / (DAY / 4)).round())


def test_a_profile_whose_devices_sleep_through_their_check_ins_gets_a_warning(simulate, tmp_path):
    profile = write_profile(tmp_path, {"duty_cycle": {"awake": "20 s", "every": "6 h"}})
    notes = simulate(TIMING, {"population.profile": profile}).summary["notes"]
    assert any("check in only once in 11" in note and "on_wake" in note for note in notes)


def test_battery_life_and_monthly_data_follow_from_a_day(fleet):
    # Rounds that keep step with the wakings would pick the same meters again and again.
    run = fleet({"battery": "10 Wh", "idle_power": "100 uW"}, 10, server__round_interval="145 min")
    [day] = run.device_day.itertuples()
    assert day.battery_days_idle == pytest.approx(36_000 / 8.64)
    assert day.battery_days_median == pytest.approx(36_000 / (8.64 + 0.1 * ATTEMPT + 3.9 * REFUSAL), rel=0.01)
    refusal = 340 + 24 * 52
    assert day.month_bytes_median == pytest.approx(
        30 * (0.1 * billed(run.attempts).mean() + 3.9 * refusal), rel=0.01
    )


def test_a_device_that_is_not_recharged_stops_when_it_is_flat(fleet):
    """Without an attempt, a battery of 100 J lasts for (100 - ATTEMPT) / (8.64 + 4 x REFUSAL) days."""
    run = fleet({"battery": "100 J", "idle_power": "100 uW"}, 20)
    lasts = (100 - ATTEMPT) / (8.64 + 4 * REFUSAL)
    assert run.attempts.checked_in.max() / DAY == pytest.approx(lasts, abs=0.3)
    assert run.summary["turned_away"]["check_ins"] == pytest.approx(4000 * lasts * 0.91, rel=0.05)
    assert run.device_day.flat_share[0] == 1
    by_device = run.attempts.groupby("device")
    days = by_device.ended.max() / DAY
    refusals = np.floor(4 * days) + 1 - by_device.size()
    assert (by_device.battery_share.sum() + (8.64 * days + refusals * REFUSAL) / 100).max() <= 1.01


def test_a_battery_that_is_taken_to_be_recharged_is_not_spent_unnoticed(fleet):
    notes = fleet({"battery": "10 J"}, 2, population__size=10).summary["notes"]
    assert any("batteries on training" in note for note in notes)


def test_a_device_keeps_to_its_data_cap_with_its_refused_check_ins(fleet):
    """Ten devices would take part four times a day. The cap allows four attempts of 211 kB a week."""
    keys = {"population__size": 10, "server__cohort": 1, "server__round_interval": None}
    run = fleet({"data_cap": "1 MB/7 d"}, 28, **keys)
    attempts = run.attempts
    weekly = billed(attempts).groupby([attempts.device, attempts.ended // (7 * DAY)]).agg(["sum", "size"])
    assert weekly["size"].tolist() == [4] * 40
    assert weekly["sum"].max() <= 1e6
    assert run.device_day.over_cap_share[0] == 1
    assert run.device_day.month_bytes_median[0] == pytest.approx(weekly["sum"].mean() * 30 / 7, rel=0.02)


def test_refused_check_ins_alone_can_use_a_cap_up(fleet):
    """After 20 refusals of 1.6 kB, there is no room for an attempt of 213 kB."""
    run = fleet({"data_cap": "245 kB/10 d"}, 20)
    assert (run.attempts.checked_in % (10 * DAY)).max() / DAY == pytest.approx(5, abs=0.6)
    assert run.attempts.checked_in.max() > 10 * DAY


def test_a_fleet_that_spends_its_cap_on_check_ins_is_warned_and_skipped_until_the_next_period(
    simulate, tmp_path
):
    """Refusals of 1.6 kB each second leave no room for an attempt after 8 min. A month has 2.6 billion."""
    profile = write_profile(tmp_path, {"data_cap": "1 MB/20 d"})
    population = {"size": 1000, "profile": profile, "check_in_interval": "1 s"}
    run = simulate(
        TIMING, {"population": population, "server.round_interval": "1 min", "stop": {"virtual_time": "30 d"}}
    )
    times = run.attempts.checked_in
    assert set(times // (20 * DAY)) == {0, 1}
    assert 300 < (times % (20 * DAY)).max() < 900
    assert any("Check-ins alone use up the data cap" in note for note in run.summary["notes"])


@pytest.mark.parametrize("availability", ["always", "diurnal"])
@pytest.mark.parametrize(
    "server",
    [{"cohort": 3}, {"cohort": 3, "pace": "1 min"}, {"mode": "fedbuff", "buffer": 2, "concurrency": 4}],
    ids=["sync", "paced", "fedbuff"],
)
def test_skipping_devices_that_hold_back_changes_nothing(
    simulate, tmp_path, monkeypatch, server, availability
):
    tier = METER | {"duty_cycle": None, "data_cap": "1 MB/20 h", "battery": "1 kJ", "idle_power": "1 mW"}
    profile = write_profile(tmp_path, {key: value for key, value in tier.items() if value})
    population = {"size": 30, "profile": profile, "availability": availability, "check_in_interval": "5 min"}
    keys = {"population": population, "server": server, "stop": {"virtual_time": "9 d"}}
    skipping = simulate(TIMING, keys)
    asked = []
    monkeypatch.setattr(CheckInScheduler, "_held_back_until", lambda self, now: asked.append(now) or 0)
    plain = simulate(TIMING, keys)
    assert asked or "pace" in server
    assert skipping.attempts.equals(plain.attempts)
    assert skipping.summary["turned_away"] == plain.summary["turned_away"]


def test_a_duty_cycle_beside_a_trace_gets_a_warning(fleet, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("device,start,end\na,0,80000\n")
    notes = fleet({}, 1, population__availability={"path": str(trace)}).summary["notes"]
    assert any("applies on top of the availability trace" in note for note in notes)


def test_the_answer_says_when_refused_check_ins_drain_the_battery(fleet):
    """Each day a meter is turned away 39.9 times for 1.01 J, and makes 0.1 attempts."""
    tier = {
        "battery": "1 Wh",
        "idle_power": "10 uW",
        "duty_cycle": {"every": "36 min", "check_in": "on_wake"},
    }
    share = 39.9 * REFUSAL / (39.9 * REFUSAL + 0.1 * ATTEMPT)
    assert f"turned away take {share:.0%} of its energy" in " ".join(device_answer(fleet(tier, 2)))


def test_budgets_survive_a_resume(fleet):
    tier = {"battery": "200 J", "idle_power": "10 uW", "data_cap": "700 kB/5 d"}
    whole = fleet(tier, 30, population__size=40, stop__rounds=30)
    half = fleet(tier, 30, population__size=40, stop__rounds=15)
    resumed = fedsim.run(whole.scenario, {"report.enabled": False}, out=half.folder, resume=True)
    assert resumed.attempts.equals(whole.attempts)


def test_a_frozen_base_comes_with_the_first_download_and_a_start_up_with_each(simulate, tmp_path):
    keys = {
        "population": {"size": 15, "profile": write_profile(tmp_path, {"startup": "3 s"})},
        "task.model.frozen": "1 MB",
        "task.download_frozen": True,
    }
    attempts = simulate(TIMING, keys).attempts
    assert (attempts.payload_down == 100_000 + 10**6 * ~attempts.device.duplicated()).all()
    assert np.allclose(attempts.trained - attempts.downloaded, 3, atol=1e-3)


def test_a_time_per_example_scales_from_its_model_or_warns(simulate, tmp_path):
    tier = {"compute": "10 ms/example"}
    runs = [
        simulate(TIMING, {"population.profile": write_profile(tmp_path, tier | more)})
        for more in ({}, {"compute_model": {"parameters": 5000}})
    ]
    assert [(run.attempts.trained - run.attempts.downloaded).mean() for run in runs] == pytest.approx(
        [0.2, 1]
    )
    assert [any("ignores the model" in note for note in run.summary["notes"]) for run in runs] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "keys",
    [
        {"task.model.hidden": [2000, 2000], "training.optimizer": "adam"},
        {"task.model": {"kind": "cnn", "channels": [64, 64]}, "training.batch_size": 200},
        {"task.model.hidden": [100, 3000], "training.batch_size": 200},
    ],
)
def test_the_memory_that_is_counted_is_near_a_real_steps_peak(keys):
    setup = set_up(load_scenario(DIGITS, keys | {"task.examples_per_device": 200}))
    module = setup.task.module.train()
    training = setup.scenario.training
    inputs, labels = (torch.tensor(each[: training.batch_size]) for each in setup.task.data.load(0))
    optimizer = (torch.optim.Adam if "training.optimizer" in keys else torch.optim.SGD)(module.parameters())
    # The scratch space of the fused kernels depends on the processor and the threads.
    with unfused(), profile(profile_memory=True) as profiler:
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs), labels).backward()
            optimizer.step()
    events = sorted((each.start_ns(), each.nbytes()) for each in profiler.profiler.kineto_results.events())
    peak = 2 * setup.workload.model_bytes + np.cumsum([size for _, size in events]).max()
    assert setup.workload.memory == pytest.approx(peak, rel=0.3)


def test_frozen_weights_take_memory_and_a_key_overrides_the_count(simulate):
    keys = {"population.profile": "iot", "task.model": {"kind": "size", "bytes": "10 kB", "frozen": "328 MB"}}
    assert set(simulate(TIMING, keys).attempts.tier) == {"linux-wifi"}
    assert len(set(simulate(TIMING, keys | {"task.memory": "100 kB"}).attempts.tier)) > 1


@pytest.mark.parametrize("name", builtin_profiles())
def test_each_built_in_number_has_a_source_or_a_range(name):
    for tier in load_profile(name).tiers:
        given = [figure for figure in tier.figures() if figure.split(".")[0] in tier.model_fields_set]
        assert [
            each for each in given if each not in tier.ranges and each.split(".")[0] not in tier.sources
        ] == []
        if name in ("phones", "iot"):
            assert {"compute", "uplink", "downlink"} <= set(tier.sources)
