"""A forecast from the first rounds against the whole run."""

import json
from random import Random

import pytest
import tomli_w
from support import DIGITS, SHARED, TIMING

from fedsim.runtime.setup import set_up
from fedsim.scenario.load import load_scenario
from fedsim.studies import forecast as module
from fedsim.studies.forecast import forecast, sizes_of

PRICES = {"prices": {"egress_per_gb": 0.09, "per_million_messages": 1.0}}


def assert_near_the_run(figures, summary):
    for key in ("rounds", "virtual_seconds", "attempts"):
        assert figures[key] == pytest.approx(summary[key], rel=0.1), key
    assert figures["bytes"] == pytest.approx(summary["bytes_up"] + summary["bytes_down"], rel=0.1)
    assert figures["cost"]["total"] == pytest.approx(summary["cost"]["total"], rel=0.1)


def test_a_short_run_is_forecast_exactly_without_training(simulate, cli, tmp_path):
    scenario = DIGITS | PRICES | {"compression": {"uplink": "quantize"}, "training": {"epochs": 2}}
    (tmp_path / "s.toml").write_text(tomli_w.dumps(scenario))
    figures = json.loads(cli("check", tmp_path / "s.toml", "--json")[1])
    summary = simulate(scenario).summary
    assert figures["simulated"]["whole"]
    for key in ("virtual_seconds", "attempts", "cost"):
        assert figures[key] == summary[key]


def random_keys(seed):
    random = Random(seed)
    keys = {"seed": seed, "population.size": random.choice([3000, 30_000]), "server.cohort": 20}
    keys |= {"population.check_in_interval": random.choice(["2 h", "24 h"]), "server.over_selection": 1.3}
    keys |= {"task.model.bytes": random.choice(["200 kB", "5 MB"]), "server.round_interval": "4 min"}
    if random.random() < 0.7:
        hours = {"start_hour": random.randrange(24), "spread_hours": random.choice([1, 2, 5])}
        keys |= {"population.availability": {"kind": "diurnal", **hours}, "server.deadline": "30 min"}
        keys["population.time_zones"] = random.choice([[0], [-8], [-5, 1]])
    if random.random() < 0.3:
        keys |= {
            "server.mode": "fedbuff",
            "server.concurrency": 5,
            "server.buffer": 20,
            "server.deadline": None,
        }
        keys |= {"server.round_interval": None, "server.over_selection": None, "population.size": 3000}
        keys["population.check_in_interval"] = "12 h"
    return keys | {"stop": random.choice([{"rounds": 1100}, {"virtual_time": "100 h"}])}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_the_first_days_tell_the_whole_run(simulate, monkeypatch, seed):
    monkeypatch.setattr(module, "ENOUGH_UPDATES", 5000 if seed == 6 else 15_000)  # that run has few updates
    scenario = load_scenario(TIMING | PRICES, random_keys(seed))
    figures = forecast(scenario, None)
    assert not figures["simulated"]["whole"]
    assert_near_the_run(figures, simulate(scenario).summary)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
@pytest.mark.parametrize("hour", [0, 8, 16])
def test_a_fleet_of_nights_is_forecast_from_any_hour(simulate, hour):
    scenario = load_scenario(
        SHARED / "scenarios/planned/nights.toml", {"population.availability.start_hour": hour}
    )
    assert_near_the_run(forecast(scenario, sizes_of(set_up(scenario))), simulate(scenario).summary)


def test_a_run_that_only_a_score_ends_is_not_checked_as_a_short_one(monkeypatch):
    """Error feedback is refused where the rounds are too few for devices to return."""
    monkeypatch.setattr(module, "ROUNDS_WITHOUT_END", 2)
    compression = {"uplink": {"kind": "top_k", "share": 0.1}, "error_feedback": True}
    scenario = load_scenario(
        DIGITS, {"compression": compression, "population.size": 10**5, "stop": {"accuracy": 0.9}}
    )
    assert forecast(scenario, sizes_of(set_up(scenario)))["rounds"] == 2


def test_a_forecast_ends_where_the_privacy_budget_does(simulate, monkeypatch):
    monkeypatch.setattr(module, "MOST_UPDATES", 1000)
    privacy = {"clip": 1, "noise_multiplier": 8, "epsilon": 4}
    scenario = load_scenario(TIMING | PRICES, {"privacy": privacy, "stop.rounds": 1000})
    figures = forecast(scenario, None)
    summary = simulate(scenario).summary
    assert not figures["simulated"]["whole"]
    assert (figures["rounds"], figures["attempts"]) == pytest.approx(
        (summary["rounds"], summary["attempts"]), rel=0.01
    )


def test_a_device_downloads_the_frozen_base_only_once(monkeypatch):
    """30,000 attempts meet all 1,000 devices. The rest is 100 kB each way."""
    monkeypatch.setattr(module, "MOST_UPDATES", 2000)
    keys = {"task.model.frozen": "20 MB", "task.download_frozen": True, "prices.egress_per_gb": 1}
    figures = forecast(load_scenario(TIMING, keys | {"server.cohort": 100, "stop.rounds": 300}), None)
    assert not figures["simulated"]["whole"]
    assert (figures["bytes"] / 1e9, figures["cost"]["total"]) == pytest.approx((26, 23), rel=0.1)
