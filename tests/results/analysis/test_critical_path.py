import pytest
from support import TIMING, write_profile

EAGER = {"population.size": 10_000, "population.check_in_interval": "1 ms", "task.model.bytes": "1 MB"}
# One second down, two to train on 20 examples, and four up.
SEVEN_SECONDS = {"downlink": "8 Mbit/s", "compute": "100 ms/example", "uplink": "2 Mbit/s"}


@pytest.fixture
def attribute(simulate, tmp_path):
    def run(overrides, *tiers):
        result = simulate(TIMING, EAGER | {"population.profile": write_profile(tmp_path, *tiers)} | overrides)
        parts = result.summary["critical_path"]
        assert sum(parts.values()) == pytest.approx(result.summary["virtual_seconds"], rel=1e-6)
        return result, {name: seconds for name, seconds in parts.items() if seconds > 0.05}

    return run


def about(**parts):
    return pytest.approx(parts, rel=0.01)


def test_a_full_round_is_its_phases_and_the_servers_compute(attribute):
    keys = {"server.compute_per_round": "5 s", "network.transport": "ideal"}
    _, parts = attribute(keys, SEVEN_SECONDS | {"round_trip": "100 ms"})
    # Three round trips to connect, one to check in, one to fetch and half of one to upload.
    assert parts == about(download=3, compute=6, upload=12, round_trip=3 * 0.55, server_compute=15)


def test_a_deadline_follows_the_missing_device_not_those_that_came(attribute):
    quick = {"downlink": "8 Mbit/s"}
    stuck = {"compute": "100 ms/example", "uplink": "400 kbit/s"}
    run, parts = attribute({"server.deadline": "10 s", "server.cohort": 20}, quick, stuck)
    assert set(run.closings.reason) == {"deadline"}
    assert parts == about(compute=6, upload=24)


def test_a_deadline_that_too_few_check_in_for_is_availability(attribute):
    scarce = {"server.deadline": "60 s", "server.cohort": 1000, "population.check_in_interval": "5 h"}
    assert attribute(scarce, SEVEN_SECONDS)[1] == about(availability=180)


def test_rounds_abandoned_for_slow_devices_do_not_blame_availability(attribute):
    run, parts = attribute({"server.deadline": "2.5 s"}, SEVEN_SECONDS)
    assert (run.summary["status"], run.summary["bottleneck"]) == ("starved", "compute")
    assert parts == about(download=100, compute=150)
    assert "a longer deadline" in run.answer


def test_the_round_that_is_open_at_the_end_is_followed_too(attribute):
    _, parts = attribute({"stop.virtual_time": "11 s"}, SEVEN_SECONDS)
    assert parts == about(download=2, compute=4, upload=5)


def test_a_lost_device_costs_the_keep_alive(attribute):
    run, parts = attribute({"server.cohort": 20, "network.keep_alive": "30 s"}, {}, {"dropout": 1.0})
    assert parts == about(gone=90)
    assert run.summary["bottleneck"] == "availability"
    assert "devices that had gone" in run.answer


def test_a_silo_still_at_work_on_an_earlier_round_is_not_unavailable(attribute):
    silos = {"population.size": 2, "server.cohort": 2, "server.deadline": "10 s", "stop.rounds": 6}
    assert attribute(silos, {}, {"compute": "1.25 s/example"})[1] == about(compute=60)


def test_a_slow_link_is_told_from_a_full_one(attribute):
    link = {"uplink": "8 Mbit/s"}
    assert attribute({"network.server_ingress": "81 Mbit/s"}, link)[1] == about(upload=3)
    assert attribute({"network.server_ingress": "40 Mbit/s"}, link)[1] == about(server_ingress=6)


@pytest.mark.parametrize("mode", ["fedbuff", "fedasync"])
def test_asynchronous_time_is_shared_as_a_places_cycle_is(attribute, mode):
    keys = {"server.mode": mode, "server.concurrency": 20, "stop": {"virtual_time": "70 s"}}
    assert attribute(keys, SEVEN_SECONDS)[1] == about(download=10, compute=20, upload=40)


def test_empty_places_wait_for_devices_as_littles_law_says(attribute):
    keys = {"server.mode": "fedbuff", "population.check_in_interval": "5000 s", "stop.rounds": 100}
    run, parts = attribute(keys, SEVEN_SECONDS)
    # Two check-ins a second, of seven seconds each, fill 14 of the 100 places.
    assert parts["availability"] / run.summary["virtual_seconds"] == pytest.approx(0.86, abs=0.015)


def test_a_backlog_at_the_server_is_not_availability(attribute):
    keys = {"server.mode": "fedasync", "server.compute_per_round": "1 s", "stop.rounds": 150}
    assert attribute(keys)[1] == about(server_compute=150)


def test_secure_aggregation_waits_for_members_that_vanish(attribute):
    keys = {"secure_aggregation": {"enabled": True, "cost_only": True}, "server.cohort": 20}
    run, parts = attribute(keys, {"uplink": "8 Mbit/s", "dropout": 0.1, "compute": "1 ms/example"})
    stalled = run.metrics.query("metric == 'secure_stalled_seconds'").value.sum()
    assert stalled > 50
    assert parts["gone"] >= stalled - 1
    assert parts["upload"] < 6


def test_regions_sums_count_as_ingress(attribute):
    _, parts = attribute({"regions": {"count": 2, "backhaul": "4 Mbit/s"}, "server.compute_per_round": "1 s"})
    assert parts == about(server_egress=6, server_ingress=6, server_compute=3)


def test_a_keep_alive_that_passes_while_others_upload_is_not_to_blame(attribute):
    keys = {"secure_aggregation.enabled": True, "server.cohort": 20, "network.keep_alive": "60 s"}
    keys |= {"network.server_ingress": "200 kbit/s", "stop.rounds": 1}
    run, parts = attribute(keys, {"uplink": "8 Mbit/s", "dropout": "3/h", "compute": "1 ms/example"})
    assert (run.attempts.outcome == "dropped").sum() >= 2
    on_the_link = run.attempts.payload_up[run.attempts.outcome == "aggregated"].sum() / 25_000
    assert parts["server_ingress"] >= 0.95 * on_the_link
