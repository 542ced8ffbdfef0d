"""Calibration against fleets whose figures are known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from support import DIGITS, TIMING, write_profile

from fedsim.clock import SECOND
from fedsim.scenario.load import load_scenario, parse_overrides
from fedsim.scenario.world.profile import load_profile
from fedsim.studies.calibration.calibrate import calibrate
from fedsim.studies.calibration.pilot import _examples_trained, read_run

TRUE = {
    "name": "board",
    "compute": {"median": "2 MFLOP/s", "sigma": 0.6},
    "uplink": {"median": "2 Mbit/s", "sigma": 0.5},
    "downlink": {"median": "4 Mbit/s", "sigma": 0.4},
    "round_trip": {"median": "80 ms", "sigma": 0.3},
    "dropout": 0.1,
}
PILOT = {"population.size": 10**5, "server.cohort": 100, "stop.rounds": 8}


@pytest.fixture
def fitted(simulate, tmp_path):
    def fit(keys, *tiers, base="silos"):
        run = simulate(
            TIMING, PILOT | {"population.profile": write_profile(tmp_path, *tiers or [TRUE])} | keys
        )
        result = calibrate(read_run(run), load_profile(base), tmp_path / "fitted.toml")
        return result, load_profile(str(tmp_path / "fitted.toml")).tiers

    return fit


@pytest.mark.parametrize(
    "keys",
    [
        {"server.deadline": "3 s", "server.min_updates": 1},
        {"server.over_selection": 1.6, "network.tls": "1.3", "network.congestion_control": "bbr"},
        {"server.over_selection": 1.2, "network.transport": "ideal", "training.epochs": 2},
        {"server.over_selection": 1.2, "network.server_egress": "60 Mbit/s"},
    ],
    ids=["a third miss the deadline", "TLS and BBR", "ideal", "a full server link"],
)
def test_a_pilot_gives_back_its_fleet(fitted, keys):
    result, [tier] = fitted(keys)
    is_shared = "network.server_egress" in keys
    medians = [each.median for each in (tier.compute, tier.uplink, tier.downlink, tier.round_trip)]
    assert medians == pytest.approx([2e6, 250e3, 500e3, 0.08 * SECOND], rel=0.15 if is_shared else 0.08)
    assert [tier.compute.sigma, tier.uplink.sigma] == pytest.approx([0.6, 0.5], abs=0.06)
    assert tier.dropout.probability == pytest.approx(0.1, abs=0.035) or tier.dropout.per_second
    assert (
        "attempts by" in tier.sources["compute"] and tier.range_of("compute")[1] < 1.1 * tier.compute.median
    )
    assert tier.compute_power and "compute_power" in tier.ranges and "compute_power" not in tier.sources
    for _, measured, predicted, *_ in result.phases[is_shared:]:
        assert predicted == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("keys", [{"compression.sub_model": 0.5}, {"evaluation.on_devices": True}])
def test_a_pilot_that_does_more_or_less_work_gives_the_same_speed(fitted, keys):
    _, [tier] = fitted(keys | {"server.cohort": 10, "stop.rounds": 1}, {"compute": "2 MFLOP/s"})
    assert tier.compute.median == 2e6


@pytest.mark.parametrize(("stated", "trained"), [(20, 20), (None, np.nan)])
def test_the_one_example_that_a_private_device_claims_is_not_believed(stated, trained):
    keys = {"privacy": {"clip": 1, "noise_multiplier": 1}, "task.examples_per_device": stated}
    run = SimpleNamespace(deployed=True, scenario=load_scenario(DIGITS, keys), summary={})
    log = pd.DataFrame({"examples": [1], "tier": "a"})
    assert _examples_trained(run, log).tolist() == pytest.approx([trained], nan_ok=True)


def test_thin_tiers_are_pooled_and_unseen_ones_stay(fitted):
    tiers = [TRUE | {"name": "low-wifi", "share": 0.9999}, TRUE | {"name": "high-wifi", "share": 0.0001}]
    tiers[1]["check_in_weight"] = 25
    _, found = fitted({"server.over_selection": 1.2, "stop.rounds": 4}, *tiers, base="phones")
    by_name = {tier.name: tier for tier in found}
    assert "pooled" in by_name["high-wifi"].sources["compute"]
    assert by_name["middle-wifi"] == load_profile("phones").tiers[2]


def test_a_day_of_check_ins_gives_their_rate_and_shape(fitted):
    pattern = {"kind": "diurnal", "peak_hour": 21, "spread_hours": 3, "start_hour": 7}
    keys = {"population.availability": pattern, "population.check_in_interval": "6 h", "server.cohort": 10}
    result, _ = fitted(keys | {"server.round_interval": "2 h", "stop.rounds": 14, "population.size": 20_000})
    found = parse_overrides(result.keys)
    assert found["population.availability"] == pytest.approx(pattern | {"share": 0.25}, abs=0.2)
    assert float(found["population.check_in_interval"].split()[0]) == pytest.approx(6 * 3600, rel=0.03)


def attempts(count=600):
    """A fifth are cut after 8 s. Without a round trip, a transfer takes its size over its rate."""
    random = np.random.default_rng(0)
    train = 4 * random.lognormal(0, 0.6, count)
    is_late = 1 + train > 8
    return pd.DataFrame(
        {
            "Client ID": np.arange(count),
            "Download (s)": 1.0,
            "train_ms": np.where(is_late, np.nan, 1000 * train).round(),
            "Upload (s)": np.where(is_late, np.nan, 0.5),
            "rtt_ms": 0,
            "elapsed_s": np.where(is_late, 8, 1.5 + train).round(3),
            "num_examples": 100,
            "Status": np.where(is_late, "Timed out", "OK"),
        }
    )


@pytest.mark.parametrize("spelling", [{}, {"sep": ";", "decimal": ","}])
def test_a_table_from_another_system_counts_those_that_missed_the_deadline(cli, tmp_path, spelling):
    attempts().to_csv(tmp_path / "log.csv", index=False, **spelling)
    status, output, _ = cli(
        "calibrate", tmp_path / "log.csv", "--model-bytes", "1MB", "--out", tmp_path / "p.toml"
    )
    assert status == 0 and "compute from 'train_ms' (ms)" in " ".join(output.split())
    [tier] = load_profile(str(tmp_path / "p.toml")).tiers
    assert (tier.compute.median, tier.compute.sigma) == pytest.approx((100 * 1.5e6 / 4, 0.6), rel=0.07)
    assert (tier.downlink.median, tier.uplink.median) == pytest.approx((1e6, 2e6), rel=0.01)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda table: table.rename(columns={"train_ms": "train"}), "names no unit"),
        (lambda table: table.assign(Status="meh"), "Write ok"),
        (lambda table: table.drop(columns="num_examples"), "a column of examples"),
        (lambda table: table.assign(fit_s=2), "may be in any of the columns"),
        (lambda table: table.assign(rtt_ms=-1), "negative"),
        (lambda table: table[["Client ID", "Status"]], "none of its columns"),
    ],
)
def test_a_table_that_is_unclear_is_refused(cli, tmp_path, change, words):
    change(attempts(20)).to_csv(tmp_path / "log.csv", index=False)
    status, _, error = cli(
        "calibrate", tmp_path / "log.csv", "--model-bytes", "1MB", "--out", tmp_path / "p.toml"
    )
    assert status == 2 and words in error
    assert not (tmp_path / "p.toml").exists()
