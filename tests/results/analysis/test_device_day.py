from functools import partial

import numpy as np
import pytest
from support import TIMING, write_profile

from fedsim.results.analysis.devices.day import write_device_day
from fedsim.runtime.device_costs import device_costs
from fedsim.runtime.setup import set_up


def test_a_day_of_one_device_adds_up_by_hand(simulate, tmp_path):
    tier = {"round_trip": "1 s", "radio_power": "2 W", "radio_tail": "5 s", "compute_power": "1 W"}
    keys = {
        "population": {"size": 10, "profile": write_profile(tmp_path, tier), "check_in_interval": "1 min"},
        "server": {"cohort": 5, "compute_per_round": "1 h"},
        "network": {"tls": "1.3", "transport": "ideal"},
        "stop.rounds": 40,
    }
    run = simulate(TIMING, keys)
    [day] = with_day(run).itertuples()
    attempts = run.attempts
    assert day.attempts == pytest.approx(24 * 5 / 10, rel=0.03)
    assert day.bytes_attempts == pytest.approx(day.attempts * 204_500, rel=0.01)
    assert day.attempts + day.turned_away == pytest.approx(24 * 60 - 12 * 6.5 / 60, abs=0.2)
    assert day.bytes_turned_away / day.turned_away == pytest.approx(4100 + 330, abs=50)
    assert day.joules_turned_away / day.turned_away == pytest.approx(2 * (5 + 5), rel=1e-3)
    most = attempts.groupby([attempts.device, attempts.admitted // 86400]).size().max()
    assert day.bytes_busiest == pytest.approx(most * 204_500, rel=0.01)


def with_day(run):
    setup = set_up(run.scenario)
    write_device_day(run, setup.population, setup.workload, partial(device_costs, setup))
    return run.device_day


def test_a_few_minutes_of_night_do_not_make_devices_check_in_by_day(simulate, tmp_path):
    night = {"kind": "diurnal", "share": 0.25, "peak_hour": 0, "spread_hours": 0.1}
    population = {"size": 10**6, "availability": night, "check_in_interval": "1 h"}
    run = simulate(
        TIMING,
        {"population": population | {"profile": write_profile(tmp_path)}, "server.round_interval": "1 min"},
    )
    [day] = with_day(run).itertuples()
    assert day.turned_away + day.attempts == pytest.approx(6, rel=0.01)


def monthly_attempts(simulate, tmp_path, availability):
    """Of the median device and of the worst hundredth: as told from three days, and in a real month."""
    population = {"size": 3000, "profile": write_profile(tmp_path), "check_in_interval": "10 min"}
    keys = {"population": population | {"availability": availability}, "task.model.bytes": "1 GB"}
    keys |= {"server.round_interval": "1 d", "server.cohort": 100}
    [day] = with_day(simulate(TIMING, keys | {"stop": {"virtual_time": "71 h"}})).itertuples()
    month = simulate(TIMING, keys | {"stop": {"virtual_time": "719 h"}}).attempts.device
    counts = np.quantile(np.bincount(month, minlength=3000), [0.5, 0.99])
    return np.array([day.month_bytes_median, day.month_bytes_worst]) / (2e9 * 1.055), counts


def test_a_months_data_comes_in_whole_attempts(simulate, tmp_path):
    told, real = monthly_attempts(simulate, tmp_path, "always")
    assert told == pytest.approx(real, abs=0.1)


def test_attempts_that_were_cut_short_do_not_shrink_the_worst_month(simulate, tmp_path):
    """In a month, 3% of the devices make an attempt. Half of those drop out, with less than 2 GB."""
    population = {"size": 100_000, "profile": write_profile(tmp_path, {"dropout": 0.5})}
    keys = {"population": population | {"check_in_interval": "1 d"}, "task.model.bytes": "1 GB"}
    keys |= {"server.round_interval": "1 d", "server.cohort": 50, "stop": {"virtual_time": "71 h"}}
    [day] = with_day(simulate(TIMING, keys)).itertuples()
    assert day.month_bytes_worst == pytest.approx(2e9 * 1.055, rel=0.02)


def test_devices_whose_hours_match_the_rounds_use_more(simulate, tmp_path):
    told, real = monthly_attempts(simulate, tmp_path, {"kind": "diurnal", "share": 0.1, "spread_hours": 12})
    assert told[0] < 0.1 and real[0] == 0
    assert told[1] == pytest.approx(real[1], rel=0.3)
