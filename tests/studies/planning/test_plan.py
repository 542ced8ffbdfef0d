"""Plans against closed forms."""

import json
import math
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support import DIGITS, TIMING, write_profile

import fedsim
from fedsim.studies.planning import samples as module
from fedsim.studies.planning.learning import RoundsNeeded
from fedsim.studies.planning.statistics import effects, percentiles
from fedsim.studies.planning.uncertainty import design_levels

STEADY = {"population.check_in_interval": "1 ms", "stop.rounds": 2}


@pytest.fixture
def in_process(monkeypatch):
    """A process takes seconds to start. Returns the calls that were made."""
    calls = []
    start_workers = module.start_workers.__wrapped__

    def here(settings, jobs):
        for workers in start_workers(settings.model_copy(update={"workers": 1}), jobs):
            yield SimpleNamespace(
                threads=workers.threads, call=lambda function: calls.append(1) or function()
            )

    monkeypatch.setattr(module, "start_workers", contextmanager(here))
    return calls


@pytest.fixture
def plan(in_process, tmp_path):
    def make(keys=None, tier=None, **options):
        profile = {"population.profile": write_profile(tmp_path, {"compute": "1 s/example"} | (tier or {}))}
        return fedsim.plan(
            TIMING, STEADY | profile | (keys or {}), **{"samples": 16, "out": tmp_path / "plan"} | options
        )

    return make


def test_one_uncertain_key_gives_its_own_percentiles_and_is_named(plan):
    """Two rounds of 20 s and of the server's time. The size is too small to matter."""
    vary = {"task.model.bytes": ("1 kB", "9 kB"), "server.compute_per_round": ("10 s", "110 s")}
    result = plan(vary=vary, samples=32)
    expected = {f"p{rank}": 2 * (20 + 10 + rank) for rank in (10, 50, 90)}
    assert result.summary["virtual_seconds"] == pytest.approx(expected, abs=3.2)  # half a sample's slice
    first, second = result.summary["drivers"]
    assert (first["name"], first["raises_time"]) == ("server.compute_per_round", True)
    assert first["time_share"] > 0.95 and second["time_share"] < 0.01
    assert json.loads((result.folder / "plan.json").read_text()) == result.summary
    assert len(result.samples) == 32


def test_a_profiles_range_is_sampled_around_its_figure(plan):
    result = plan(tier={"ranges": {"compute": ["0.5 s/example", "8 s/example"]}}, samples=32)
    expected = {"p10": 40 * 0.5**0.8, "p50": 40, "p90": 40 * 8**0.8}
    assert result.summary["virtual_seconds"] == pytest.approx(expected, rel=0.07)
    assert "compute of the devices, so measure it first" in str(result)


def test_the_cheapest_setting_in_time_is_chosen_and_known_forecasts_are_kept(plan, in_process):
    """A smaller cohort is cheaper. The interval keeps a round from ending in 20 s."""
    keys = {"prices.egress_per_gb": 1000, "stop.rounds": 3, "population.check_in_interval": "10 s"}
    choose = {"server.cohort": [10, 4], "server.round_interval": ["1 s", "100 s"]}
    result = plan(keys, choose=choose, within="2 min", samples=2)
    best, *others = result.summary["choices"]
    assert best["set"] == ["server.cohort=4", "server.round_interval=1 s"]
    assert (best["meets"], best["on_front"], best["alters_learning"]) == (True, True, True)
    assert [each["meets"] for each in others] == [True, False, False]
    assert not any(each["on_front"] for each in others[1:])
    assert not others[0]["alters_learning"]
    late = plan(keys, choose=choose, within="30 s", samples=2)
    assert len(in_process) == 8
    assert "No setting ends within 30 s" in str(late) and "training on the devices" in str(late)


def test_samples_that_starve_never_finish(plan):
    result = plan({"server.deadline": "50 s"}, vary={"population.speedup.compute": (0.3, 0.7)})
    assert result.summary["choices"][0]["unfinished"] == 4
    assert result.summary["virtual_seconds"]["p90"] is None
    assert "4 of 16 samples never finish" in (result.folder / "plan.html").read_text()


def test_a_setting_that_spends_its_privacy_budget_early_is_not_the_cheapest_in_time(plan):
    keys = {"privacy": {"clip": 1, "noise_multiplier": 50, "epsilon": 4}}
    choose = {"privacy.noise_multiplier": [3, 50]}
    result = plan(keys | {"stop.rounds": 40}, choose=choose, within="1 d", samples=2)
    best, cut_short = result.summary["choices"]
    assert (best["set"], best["rounds"]["p50"]) == (["privacy.noise_multiplier=50"], 40)
    assert (cut_short["in_time"], cut_short["unfinished"]) == (0, 2)
    assert "privacy.epsilon ends the run after" in cut_short["unfinished_because"]
    page = (result.folder / "plan.html").read_text()
    assert "40 rounds of 10 updates" in page and "ε" in page and "With only 2 samples" in page


def test_a_sample_that_runs_out_of_time_before_its_rounds_never_finishes(plan):
    result = plan({"stop.rounds": 10, "stop.virtual_time": "70 s"}, within="1 h", samples=2)
    assert "stop.virtual_time ends the run after 3 of its 10 rounds" in str(result)
    assert result.summary["choices"][0]["in_time"] == 0


def test_training_runs_give_the_rounds_and_cover_their_own_settings(plan, simulate):
    keys = {"stop": {"accuracy": 0.4, "rounds": 30}, "training.learning_rate": 0.3, "training.epochs": 3}
    runs = [simulate(DIGITS, keys | {"seed": seed}) for seed in range(3)]
    result = plan({"training.epochs": 3}, training=runs, choose={"training.epochs": [1, 3]}, samples=8)
    marks = {each["set"][0]: each["alters_learning"] for each in result.summary["choices"]}
    assert marks == {"training.epochs=1": True, "training.epochs=3": False}
    rounds = stats.gmean([run.summary["rounds"] for run in runs])
    assert result.summary["rounds"]["p50"] == pytest.approx(rounds, abs=1)
    assert result.samples.virtual_seconds.to_numpy() == pytest.approx(
        result.samples.rounds * 20 * result.samples["training.epochs"], rel=0.01
    )
    with pytest.raises(fedsim.InputError, match="did not reach 99% accuracy"):
        plan(training=runs, target=0.99)


def test_the_rounds_spread_as_the_training_runs_did():
    rounds = RoundsNeeded([1000, 4000])
    sigma = math.log(2) * math.sqrt(2) * math.sqrt(1.5)
    assert [rounds.at(0.5), rounds.at(stats.norm.cdf(1))] == [2000, round(2000 * math.exp(sigma))]


def test_a_percentile_beside_an_endless_sample_is_endless():
    assert percentiles(np.array([1, 2, 3, np.inf])) == {"p10": 1, "p50": 2.5, "p90": None}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "server.cohort=5"], "KEY=LOW..HIGH"),
        (["--vary", "server.cohort=90..50"], "the first must be less"),
        (["--vary", "server.cohrt=5..9"], "cohort"),
        (["--vary", "server.deadline=5 s..9 MB"], "server.deadline"),
        (["--vary", "network.tls=1.2..1.3", "--choose", "network.tls=none"], "not both"),
        (["--within", "3"], "with a unit"),
        (["--samples", "100000"], "the limit is 20,000"),
        (["--target", "0.9"], "needs training runs"),
        (["--set", "stop={accuracy=0.9}"], "needs stop.rounds"),
    ],
)
def test_an_unsound_request_is_refused_before_any_work(cli, tmp_path, flags, words):
    status, _, error = cli("plan", "digits", *flags, "--out", tmp_path / "plan")
    assert status == 2 and words in error
    assert not (tmp_path / "plan").exists()


@pytest.mark.slow
def test_the_command_plans_a_real_model_over_processes(cli, simulate, tmp_path, preloaded):
    profile = write_profile(
        tmp_path, {"name": "<b>", "uplink": "1 Mbit/s", "ranges": {"uplink": ["1 Mbit/s", "1 Mbit/s"]}}
    )
    keys = {"population.profile": profile, "stop": {"rounds": 3}}
    flags = ["--set", f"population.profile={profile}", "--set", "stop={rounds=3}", "--samples", 2]
    status, output, _ = cli("plan", "digits", *flags, "--out", tmp_path / "plan")
    assert status == 0 and "plan.html" in output
    planned = json.loads((tmp_path / "plan/plan.json").read_text())["virtual_seconds"]
    assert simulate("digits", keys).summary["virtual_seconds"] in (planned["p10"], planned["p90"])


@pytest.mark.parametrize("count", [16, 64])
def test_inputs_without_an_effect_get_no_share(count):
    """The two that matter have variances of 4 to 1."""
    levels = design_levels(23, count, 3)
    shares = effects(levels, 2 * levels[:, 0] - levels[:, 5])
    assert shares[[0, 5]] == pytest.approx([0.8, -0.2], abs=0.1)
    assert np.abs(np.delete(shares, [0, 5])).max() < 0.02


def test_four_samples_name_no_input():
    """Among 23 inputs, one has the order of any four results."""
    levels = design_levels(23, 4, 3)
    assert not effects(levels, levels[:, 7]).any()
