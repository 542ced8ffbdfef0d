"""Every pair of settings works, or is refused before any work with its reason."""

import random
from itertools import combinations, product

import pytest
from support import DIGITS

import fedsim
from fedsim.scenario.load import load_scenario

BASE = {"population.size": 300, "population.check_in_interval": "10 s", "stop.rounds": 4}
BASE |= {"run.score_groups": False}
BASE |= {"server.cohort": 8, "server.over_selection": 1.25, "server.concurrency": 12, "server.buffer": 4}
PRIVATE = {"privacy.clip": 0.5, "privacy.noise_multiplier": 0.1, "privacy.max_participations": 2}
WINDOW = {"window": "1 s"}
SETTINGS = {
    "mode": {name: {"server.mode": name} for name in ("sync", "fedbuff", "fedasync")},
    "broker": {name: {"run.broker": name} for name in ("memory", "mosquitto", "embedded")},
    "selector": {
        "first_come": {},
        "uniform": {"server.selector": {"kind": "uniform", **WINDOW}},
        "quota": {"server.selector": "quota"},
        "power_of_choice": {
            "server.selector": {"kind": "power_of_choice", **WINDOW},
            "population.addressable": True,
        },
        "oort": {"server.selector": {"kind": "oort", **WINDOW}, "population.addressable": True},
        "oracle": {"server.selector": "oracle"},
    },
    "compression": {
        "plain": {},
        "quantized": {"compression.uplink": {"kind": "quantize", "bits": 6}, "compression.downlink": "half"},
        "chain": {"compression.uplink": ["top_k", "quantize", "entropy"], "compression.error_feedback": True},
        "sub_model": {"compression.sub_model": 0.75},
    },
    "privacy": {"open": {}}
    | {name: PRIVATE | {"privacy.noise": name} for name in ("central", "tree", "local")},
    "secure": {"clear": {}, "masked": {"secure_aggregation.enabled": True}},
    "attack": {
        "honest": {},
        "backdoor": {"attack": {"kind": "backdoor", "share": 0.2, "scale": 2}},
        "defended": {"attack": {"kind": "sign_flip", "share": 0.2}, "server.aggregator": "median"},
    },
    "workers": {f"{count}w": {"run.workers": count} for count in (1, 2)},
    "resume": {"whole": {}, "resumed": {}},
}
NAMES = {name: overrides for values in SETTINGS.values() for name, overrides in values.items()}
PAIRS = [pair for first, second in combinations(SETTINGS.values(), 2) for pair in product(first, second)]


def overrides_of(names):
    return BASE | {key: value for name in names for key, value in NAMES[name].items()}


def refusal(names):
    try:
        load_scenario(DIGITS, overrides_of(names))
    except fedsim.InputError as error:
        return str(error)


def covering_cases():
    """Greedily, a few full combinations that hold every accepted pair."""
    chance = random.Random(0)
    cases = []
    left = [pair for pair in PAIRS if not refusal(pair)]
    while left:
        case = list(left[0])
        for values in chance.sample(list(SETTINGS.values()), len(SETTINGS)):
            if not set(values) & set(case):
                allowed = [name for name in values if not refusal([*case, name])]
                case.append(max(allowed, key=lambda name: sum(set(pair) <= {*case, name} for pair in left)))
        cases.append(case)
        left = [pair for pair in left if not set(pair) <= set(case)]
    return cases


def test_a_refused_pair_gets_a_reason():
    reasons = {pair: reason for pair in PAIRS if (reason := refusal(pair))}
    assert {("fedbuff", "masked"), ("masked", "defended"), ("central", "defended")} <= reasons.keys()
    for pair, reason in reasons.items():
        tables = {key.split(".")[0] for name in pair for key in NAMES[name]}
        assert any(table in reason for table in tables)
        assert "unknown" not in reason


@pytest.mark.slow
def test_every_accepted_pair_runs_and_repeats(simulate, subtests):
    for case in covering_cases():
        with subtests.test("-".join(case)):
            overrides = overrides_of(case)
            options = {}
            if "resumed" in case:
                options = {"out": simulate(DIGITS, overrides | {"stop.rounds": 2}).folder, "resume": True}
            run = simulate(DIGITS, overrides, **options)
            plain = simulate(DIGITS, overrides | {"run.broker": "memory", "run.workers": 1})
            assert (run.summary["status"], run.summary["rounds"]) == ("finished", 4)
            assert (run.summary["epsilon"] is None) == ("open" in case)
            assert run.summary["updates"] == (run.attempts.outcome == "aggregated").sum()
            assert "rejected" not in set(run.attempts.outcome)
            for key in ("model_sha256", "virtual_seconds", "bytes_up", "bytes_down", "epsilon"):
                assert run.summary[key] == plain.summary[key], key
