"""Capacity tables, memory, energy and the built-in profiles."""

import numpy as np
import pytest
import tomli_w
from support import TIMING, write_profile

from fedsim.errors import InputError
from fedsim.runtime.deploy.observed_profile import ObservedProfile
from fedsim.scenario.files import builtin_profiles
from fedsim.scenario.load import load_scenario
from fedsim.scenario.world.profile import load_profile
from fedsim.world.population.population import Population
from fedsim.world.workload import Workload

WORK = Workload(10**6, 1e6, memory=3 * 10**6)


def populate(profile, size, **keys):
    table = {"size": size, "profile": str(profile), **keys}
    return Population(load_scenario(TIMING, {"population": table, "server.cohort": 1}))


@pytest.mark.parametrize(
    "text",
    [
        "compute_ms,uplink_mbps,rtt_ms\n10,8,5\n20,16,6\n30,24,7\n",
        "Compute (ms/example);UPLOAD_MBPS;Ping (s)\n10;8;0,005\n20;16;0,006\n30;24;0,007\nn/a;1;1\n",
        "compute_gflops,uplink_MBps,round_trip\n0.1,1,5 ms\n0.05,2,6 ms\n0.0333333333,3,0.007 s\n",
        "compute,uplink,rtt_ms\n10 ms/example,8 Mbit/s,5\n20 ms/example,2 MB/s,6\n30 ms/example,24 Mbps,7\n",
    ],
)
def test_devices_take_whole_rows_equally_often(text, tmp_path):
    (tmp_path / "c.csv").write_text(text)
    population = populate(tmp_path / "c.csv", 30)
    found = sorted(
        (t.time_per_example, t.uplink, t.round_trip) for t in population.traits(np.arange(30), WORK)
    )
    assert np.array(found) / 1e6 == pytest.approx(np.repeat([[10, 1, 5], [20, 2, 6], [30, 3, 7]], 10, axis=0))
    assert "tier measured has no downlink: 30 Mbit/s is assumed" in population.notes


def test_a_ceiling_cuts_only_the_tail_of_a_spread(tmp_path):
    def uplinks(**ceiling):
        profile = write_profile(tmp_path, {"uplink": {"median": "1 MB/s", "sigma": 1.5, **ceiling}})
        return np.array([each.uplink for each in populate(profile, 500).traits(np.arange(500), WORK)])

    assert uplinks().max() > 3e6
    assert uplinks(most="3 MB/s").tolist() == np.minimum(uplinks(), 3e6).tolist()
    with pytest.raises(InputError, match="less than the median"):
        uplinks(most="0.5 MB/s")


def test_no_built_in_phone_beats_the_fastest_speed_test():
    traits = populate("phones", 5000).traits(np.arange(5000), WORK)
    assert max(each.downlink for each in traits) * 8 == pytest.approx(1526.6e6, rel=0.01)


def test_a_tier_maps_columns_and_overrides_them(tmp_path):
    (tmp_path / "c.csv").write_text("a,b,compute_ms\n8,1,7\n16,4,7\n")
    capacity = {"path": "c.csv", "columns": {"uplink": "a", "memory": "b"}, "units": {"uplink": "Mbit/s"}}
    tier = {"name": "t", "share": 1, "compute": "1 s/example", "capacity": capacity}
    (tmp_path / "p.toml").write_text(tomli_w.dumps({"tiers": [tier]}))
    with pytest.raises(InputError, match="column 'b' names no clear unit"):
        populate(tmp_path / "p.toml", 10)
    capacity["units"]["memory"] = "MB"
    (tmp_path / "p.toml").write_text(tomli_w.dumps({"tiers": [tier]}))
    population = populate(tmp_path / "p.toml", 11)
    able = np.flatnonzero(population.check_in_weights(np.arange(11), WORK))
    assert {(t.uplink, t.time_per_example) for t in population.traits(able, WORK)} == {(2e6, 1e9)}
    assert population.left_out == 11 - len(able)


def test_devices_without_the_memory_are_left_out_and_counted(simulate, tmp_path):
    profile = write_profile(tmp_path, {"memory": "299 kB"}, {"memory": "300 kB"})
    run = simulate(TIMING, {"population.profile": profile})
    assert set(run.attempts.tier) == {"tier 1"}
    assert any(note.startswith("500 of 1,000 devices are left out") for note in run.summary["notes"])
    with pytest.raises(InputError, match="no device has the 3 MB"):
        simulate(TIMING, {"population.profile": profile, "task.model.bytes": "1 MB"})


def test_speedup(tmp_path):
    usual, faster = (
        populate("phones", 5, speedup=speedup).traits(np.arange(5), WORK)[3]
        for speedup in ({}, {"uplink": 2, "downlink": 3, "compute": 4, "round_trip": 5})
    )
    assert (faster.uplink / usual.uplink, faster.downlink / usual.downlink) == pytest.approx((2, 3))
    ratios = usual.time_per_example / faster.time_per_example, usual.round_trip / faster.round_trip
    assert ratios == pytest.approx((4, 5))


@pytest.mark.parametrize(
    ("leaves_at", "tail", "training", "radio"),
    [
        (99, "3 s", 10, 1 + 3 + 2 + 3),
        (99, "12 s", 10, 1 + 10 + 2 + 12),
        (5, "3 s", 4, 1 + 3),
        (0.5, "3 s", 0, 3.5),
    ],
)
def test_energy_is_power_times_time(leaves_at, tail, training, radio, simulate, tmp_path):
    """1 s down, 10 s of training, 2 s up."""
    (tmp_path / "t.csv").write_text(f"device,start,end\na,0,{leaves_at}\na,200,201\n")
    tier = {"downlink": "8 Mbit/s", "uplink": "4 Mbit/s", "compute": "0.5 s/example", "radio_tail": tail}
    profile = write_profile(
        tmp_path, tier | {"compute_power": "2 W", "radio_power": "500 mW", "battery": "1 Wh"}
    )
    table = {
        "size": 1,
        "profile": profile,
        "availability": str(tmp_path / "t.csv"),
        "check_in_interval": "1 ms",
    }
    changes = {
        "population": table,
        "server.cohort": 1,
        "task.model.bytes": "1 MB",
        "stop.virtual_time": "20 s",
    }
    attempt = simulate(TIMING, changes).attempts.iloc[0]
    expected = (2 * training, radio / 2, (2 * training + radio / 2) / 3600)
    assert (attempt.joules_compute, attempt.joules_radio, attempt.battery_share) == pytest.approx(
        expected, rel=0.01
    )


@pytest.mark.parametrize("name", builtin_profiles())
def test_built_in_profiles_run_and_mark_each_figure(name, simulate):
    run = simulate(TIMING, {"population.profile": name, "task.model.bytes": "50 kB"})
    assert run.summary["status"] == "finished" and (run.attempts.joules_radio > 0).all()
    profile = load_profile(name)
    for tier in profile.tiers:
        assert tier.memory and {*profile.assumed()[tier.name], *tier.sources} >= tier.model_fields_set - {
            "name",
            "sources",
            "ranges",
        }
    assert load_profile(str(run.folder / "profile.toml")).tiers[0].uplink == profile.tiers[0].uplink


def test_a_table_and_a_tier_with_the_same_speed_mask_equally_slowly(simulate, tmp_path):
    (tmp_path / "table.csv").write_text("compute_gflops,uplink_mbps,downlink_mbps\n0.05,100000,100000\n")
    tier = write_profile(tmp_path, {"compute": "0.05 GFLOP/s"})
    from_table, from_tier = (
        simulate(TIMING, {"population.profile": profile, "secure_aggregation.enabled": True}).summary[
            "metrics"
        ]
        for profile in (str(tmp_path / "table.csv"), tier)
    )
    assert from_table["secure_seconds"] == pytest.approx(from_tier["secure_seconds"])


def test_what_a_deployment_did_not_measure_stays_with_the_capacity_table(tmp_path):
    (tmp_path / "table.csv").write_text("compute_gflops,uplink_mbps\n0.05,10\n")
    observed = ObservedProfile()
    observed.add("phone", {"uplink": 1e6}, dropped=False)
    (tmp_path / "observed.toml").write_text(observed.as_toml(load_profile(str(tmp_path / "table.csv")), 1e6))
    [tier] = load_profile(str(tmp_path / "observed.toml")).tiers
    assert (tier.uplink.median, tier.capacity.path) == (1e6, tmp_path / "table.csv")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (key, f"{number} {unit}")
        for number in ("1e300", "1e-300")
        for key, unit in {
            "compute": "FLOP/s",
            "uplink": "bit/s",
            "round_trip": "ns",
            "radio_power": "W",
            "battery": "J",
            "dropout": "/s",
            "disconnects": "/s",
        }.items()
    ]
    + [("check_in_weight", 1e308), ("check_in_weight", 1e-300)]
    + [("downlink", {"median": "1e300 bit/s", "sigma": 1})],
)
def test_extreme_figures_are_refused_by_key(key, value, tmp_path):
    with pytest.raises(InputError, match=rf"tiers\[1\]\.{key}"):
        load_profile(write_profile(tmp_path, {key: value}))


def test_some_tiers_can_be_written_as_a_profile(cli, tmp_path):
    out = tmp_path / "wifi.toml"
    assert cli("profiles", "phones", "--tiers", "*-WiFi", "--out", out)[0] == 0
    whole = [tier for tier in load_profile("phones").tiers if tier.name.endswith("wifi")]
    for copy, tier in zip(load_profile(str(out)).tiers, whole, strict=True):
        assert copy.share == pytest.approx(tier.share / sum(each.share for each in whole), abs=1e-6)
        assert (copy.name, copy.uplink, copy.sources) == (tier.name, tier.uplink, tier.sources)
    assert "already exists" in cli("profiles", "iot", "--out", out)[2]
    assert "no tier matches" in cli("profiles", "iot", "--tiers", "x", "--out", tmp_path / "x.toml")[2]
