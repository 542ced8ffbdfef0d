import numpy as np
import pytest
from support import DIGITS, TIMING, write_profile

from fedsim.results.analysis.advice import FLEET_CHANGES, recommended
from fedsim.scenario.load import parse_overrides
from fedsim.studies import what_if as module
from fedsim.studies.changes import Change
from fedsim.studies.report import set_up_again, what_if
from fedsim.studies.what_if import brief_what_if


def spread(median):
    return {"median": median, "sigma": 0.1}


ORDINARY = {"compute": spread("5 ms/example"), "uplink": spread("8 Mbit/s"), "downlink": spread("8 Mbit/s")}
COMMON = {
    "population.check_in_interval": "1 s",
    "network": {"server_ingress": "10 Gbit/s", "server_egress": "10 Gbit/s"},
    "server.compute_per_round": "10 ms",
}
# The bottleneck, the tier's and the scenario's keys that cause it, the best advice, and what matters most
# about the fleet.
CASES = [
    ("availability", {}, {"population.check_in_interval": "1 h", "stop.rounds": 8}, "check_in", None),
    ("download", {"downlink": spread("100 kbit/s")}, {}, "model", "downlink"),
    ("compute", {"compute": spread("1 s/example")}, {"training.epochs": 2}, "epochs", "compute"),
    ("upload", {"uplink": spread("100 kbit/s")}, {}, "updates", "uplink"),
    ("round_trip", {"round_trip": spread("2 s")}, {"network.tls": "1.2"}, "tls", "round_trip"),
    ("server_egress", {}, {"network.server_egress": "1 Mbit/s"}, "cdn", None),
    ("server_ingress", {}, {"network.server_ingress": "1 Mbit/s"}, "server_ingress", None),
    ("server_compute", {}, {"server.compute_per_round": "10 s"}, "server_compute", None),
]


@pytest.mark.parametrize("mode", ["sync", pytest.param("fedbuff", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_each_bottleneck_is_named_and_its_remedy_is_advised(simulate, tmp_path, mode, case):
    bottleneck, tier, keys, remedy, sensitive_to = case
    server = {"server.mode": mode} | ({"server.concurrency": 10} if mode == "fedbuff" else {})
    profile = {"population.profile": write_profile(tmp_path, ORDINARY | tier)}
    run = simulate(TIMING, COMMON | server | profile | keys)
    assert run.summary["bottleneck"] == bottleneck
    ranking = what_if(run)
    assert remedy in [row["name"] for row in recommended(run)]
    if sensitive_to:
        assert ranking.name[ranking.name.isin(FLEET_CHANGES)].iloc[0] == sensitive_to


def random_scenario(folder, seed):
    random = np.random.default_rng(seed)

    def quantity(low, high, unit):
        return f"{np.exp(random.uniform(np.log(low), np.log(high))):.3g} {unit}"

    def tier():
        ranges = {"compute": (1, 300, "ms/example"), "round_trip": (10, 500, "ms")}
        ranges |= dict.fromkeys(("uplink", "downlink"), (5, 1000, "kbit/s"))
        medians = {
            key: {"median": quantity(*each), "sigma": random.uniform(0, 1)} for key, each in ranges.items()
        }
        return medians | {"dropout": random.uniform(0, 0.2)}

    server = {"mode": str(random.choice(["sync", "sync", "fedbuff", "fedasync"]))}
    if server["mode"] == "sync":
        server |= {"cohort": 6, "over_selection": float(random.choice([1, 1.5])), "min_updates": 2}
        server |= {"deadline": quantity(15, 60, "s")} if random.random() < 0.6 else {}
    else:
        server |= {"concurrency": 10} | ({"buffer": 5} if server["mode"] == "fedbuff" else {})
    return {
        "seed": seed,
        "population.size": 400,
        "population.profile": write_profile(folder, tier(), tier()),
        "population.availability": str(random.choice(["always", "diurnal"])),
        "population.check_in_interval": quantity(10, 300, "s"),
        "task.partition": {"kind": "correlated", "size_ratio": 3} if seed % 2 else "iid",
        "server": server | {"compute_per_round": quantity(0.01, 3, "s")},
        "network": {name: quantity(30, 3000, "kbit/s") for name in ("server_ingress", "server_egress")},
        "stop.rounds": 15 if server["mode"] == "fedasync" else 4,
        "evaluation.every": 100,
        "run.workers": 1,
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_predictions_match_full_training_runs(simulate, tmp_path, record_property, seed):
    keys = random_scenario(tmp_path, seed) | {"run.score_groups": False}
    run = simulate(DIGITS, keys)
    total = sum(run.summary["critical_path"].values())
    assert total == pytest.approx(run.summary["virtual_seconds"], rel=1e-3)
    ranking = what_if(run).dropna(subset="seconds")
    assert len(ranking) >= 9
    actual = [
        simulate(DIGITS, keys | parse_overrides(each)).summary["virtual_seconds"] for each in ranking["set"]
    ]
    record_property("worst_error", max(abs(ranking.seconds / actual - 1)))
    assert list(ranking.seconds) == pytest.approx(actual, rel=0.05)


def test_the_report_replays_a_short_run_whole_with_every_change(simulate):
    run = simulate(TIMING, COMMON | {"stop.rounds": 30})
    brief_what_if(run, set_up_again(run))
    ranking = run.read_json("whatif")
    assert (ranking["replayed_rounds"], ranking["seconds"]) == (30, run.summary["virtual_seconds"])
    assert set(run.what_if.name) == {change.name for change in module.changes_for(run)}
    best = run.what_if.iloc[0]
    assert best.seconds == simulate(run.scenario, parse_overrides(best["set"])).summary["virtual_seconds"]


def test_the_reports_replays_are_bounded_and_extend_to_the_whole_run(simulate, tmp_path, monkeypatch):
    profile = write_profile(tmp_path, ORDINARY | {"compute": spread("1 s/example")})
    run = simulate(TIMING, COMMON | {"population.profile": profile, "stop.rounds": 60, "training.epochs": 2})
    replay = module.replay
    timings = []
    monkeypatch.setattr(module, "replay", lambda *each: timings.append(replay(*each)) or timings[-1])
    monkeypatch.setattr(module, "WHOLE_ATTEMPTS", 400)
    brief_what_if(run, set_up_again(run))
    assert sum(timing.updates for timing in timings) <= 400
    best = run.what_if.set_index("name").loc["epochs"]
    actual = simulate(run.scenario, parse_overrides(best["set"])).summary["virtual_seconds"]
    assert best.seconds == pytest.approx(actual, rel=0.01)
    assert "Train for 1 epoch to save about 50" in run.answer


def test_the_rounds_of_one_night_do_not_stand_for_a_run_of_days(simulate, monkeypatch):
    night = {"kind": "diurnal", "share": 0.25, "peak_hour": 2, "spread_hours": 0.1, "start_hour": 0}
    keys = {"population.availability": night, "server.round_interval": "10 min", "stop.rounds": 100}
    run = simulate(TIMING, keys)
    monkeypatch.setattr(module, "WHOLE_ATTEMPTS", 500)
    brief_what_if(run, set_up_again(run))
    assert run.summary["virtual_seconds"] > 86_400
    assert run.what_if.empty
    assert "fedsim whatif" in run.answer


def test_rounds_too_large_for_the_bound_are_not_replayed(simulate, monkeypatch):
    monkeypatch.setattr(module, "WHOLE_ATTEMPTS", 20)
    run = simulate(TIMING)
    brief_what_if(run, set_up_again(run))
    assert run.what_if.empty
    assert "fedsim whatif" in run.answer


def test_a_starved_run_learns_which_change_gets_it_going(simulate, tmp_path):
    profile = write_profile(tmp_path, {"compute": "1 s/example"})
    run = simulate(
        TIMING, COMMON | {"population.profile": profile, "server.deadline": "15 s", "server.cohort": 2}
    )
    assert run.summary["status"] == "starved"
    assert list(what_if(run).dropna(subset="seconds").name) == ["compute", "longer_deadline"]
    assert run.answer.endswith("To get to round 1, double the deadline.")


def test_a_replay_uses_the_profile_that_the_run_had(simulate, tmp_path):
    run = simulate(TIMING, {"population.profile": write_profile(tmp_path, ORDINARY)})
    write_profile(tmp_path, {"uplink": "1 kbit/s"})
    what_if(run)
    assert run.read_json("whatif")["seconds"] == run.summary["virtual_seconds"]


@pytest.mark.parametrize(
    ("chain", "saved"),
    [
        ("half", 1 / 2),
        ({"kind": "quantize", "rotate": True}, 1 / 2),
        ([{"kind": "random_k", "share": 0.5}], 3 / 4),
    ],
)
def test_updates_that_are_compressed_already_shrink_by_a_flag(simulate, tmp_path, chain, saved):
    keys = COMMON | {"population.profile": write_profile(tmp_path, {"uplink": "8 kbit/s"})}
    run = simulate(TIMING, keys | {"compression.uplink": chain, "stop.rounds": 1})
    best = what_if(run).query("name == 'updates'").iloc[0]
    assert best.saved == pytest.approx(saved, abs=0.03)
    assert simulate(run.scenario, parse_overrides(best["set"])).summary["virtual_seconds"] == best.seconds


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"secure_aggregation": {"enabled": True, "cost_only": True}},
        {"regions": {"count": 2, "backhaul": "1 Mbit/s"}},
        {"privacy": {"clip": 1, "noise_multiplier": 1, "max_participations": 1}},
        {"compression.sub_model": 0.5, "server.selector": "oracle"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_an_unchanged_replay_takes_as_long_as_the_training_run(simulate, keys):
    run = simulate(DIGITS, keys | {"stop.rounds": 2})
    timing = module.replay(set_up_again(run), {}, 2, 1000)
    assert timing.ends == pytest.approx(list(run.rounds.virtual_seconds), rel=1e-3)


def test_a_change_that_the_scenario_refuses_is_named_with_the_reason(simulate, cli):
    keys = {"server.algorithm": "scaffold", "population.addressable": True, "stop.rounds": 1}
    run = simulate(TIMING, keys)
    status, output, _ = cli("whatif", run.folder)
    assert status == 0 and "over_selection" not in set(run.what_if.name)
    assert "Not replayed: over-select 1.3 times the cohort (server.algorithm: scaffold" in output


def test_a_replay_is_checked_by_the_runs_own_rounds(simulate, monkeypatch):
    """The residuals of one round's devices fit, and those of all devices would not."""
    monkeypatch.setattr("fedsim.updates.compression.assembly.MAX_RESIDUAL_BYTES", 10**5)
    compression = {"uplink": {"kind": "top_k", "share": 0.1}, "error_feedback": True}
    run = simulate(DIGITS, {"compression": compression, "stop.rounds": 1})
    assert module.replay(set_up_again(run), {}, 1, 1000).ends == list(run.rounds.virtual_seconds)


def test_a_change_that_sends_the_same_entropy_coded_bytes_costs_the_same(simulate):
    keys = {"compression.uplink": [{"kind": "quantize", "bits": 4}, "entropy"], "prices.ingress_per_gb": 1}
    run = simulate(DIGITS, keys | {"stop.rounds": 1})
    change = Change("compute", "", (), {"population.speedup.compute": 2})
    cost = module._cost(run, set_up_again(run), change)
    assert cost == pytest.approx(run.summary["cost"]["total"], rel=0.03)


def test_a_cdn_without_a_price_is_not_shown_as_free(simulate):
    run = simulate(TIMING, {"prices.egress_per_gb": 1, "stop.rounds": 1})
    setup = set_up_again(run)
    assert module._cost(run, setup, Change("cdn", "", (), {"network.cdn": {}})) is None
    priced = Change("cdn", "", (), {"network.cdn": {}, "prices.cdn_per_gb": 1})
    assert module._cost(run, setup, priced) > 0.9 * run.summary["cost"]["total"]


def test_a_change_that_floods_the_server_with_check_ins_is_left_out(simulate, monkeypatch, tmp_path):
    monkeypatch.setattr(module, "FEW_CANDIDATES", 0)
    (tmp_path / "trace.csv").write_text("device,start_s,end_s,period_s\na,0,600,36000\n")
    population = {"availability": {"path": str(tmp_path / "trace.csv"), "jitter": "10 h"}, "size": 1000}
    population |= {
        "profile": write_profile(tmp_path, {"data_cap": "1 GB/30 d"}),
        "check_in_interval": "1 min",
    }
    run = simulate(TIMING, {"population": population, "server.round_interval": "1 h"})
    ranking = module.full_what_if(run, set_up_again(run), iter)
    assert ["too long to replay" in row["reason"] for row in ranking["refused"]] == [True]
    assert len(ranking["changes"]) > 5
