"""On random mixtures of all features, a run that is resumed from any round equals the undisturbed one."""

import shutil
from random import Random

import pytest
from invariants import assert_adds_up
from support import ROOT, write_profile

import fedsim
from fedsim.runtime.checkpoint import Checkpoints

INPUTS = ROOT / "tests/compatibility/format-1/inputs"
BASE = {
    "population": {"size": 60, "check_in_interval": "10 s"},
    "task": {"model": {"kind": "size", "bytes": "30 kB"}, "examples_per_device": 20},
    "server": {"cohort": 6, "concurrency": 12, "buffer": 3},
    "network": {"keep_alive": "8 s"},
    "run": {"broker": "memory", "workers": 1},
    "report": {"enabled": False},
    "stop": {"rounds": 8, "virtual_time": "20 d"},
}
TRAINED = {"task.dataset": "digits", "task.model": {"kind": "mlp", "hidden": [4]}}
NAMED = {"population.addressable": True}
PRIVATE = TRAINED | {"privacy": {"clip": 0.5, "noise_multiplier": 0.1, "max_participations": 3}}
SOON = {"stop.virtual_time": "2 h"}  # some mixtures abandon every round
ENTROPY = ["top_k", "quantize", "entropy"]
SLOW = {"compute": {"median": "200 ms/example", "sigma": 0.7}, "round_trip": "300 ms"}
SLOW |= {"uplink": {"median": "20 kbit/s", "sigma": 0.8}, "downlink": "50 kbit/s"}
TIERS = [
    [SLOW | {"dropout": 0.2}, SLOW | {"dropout": "100/h"}],
    [SLOW | {"loss": 0.02, "disconnects": "300/h"}, SLOW],
    [SLOW | {"duty_cycle": {"awake": "5 s", "every": "20 s"}}],
    [SLOW | {"uplink": {"trace": str(INPUTS / "link.csv")}, "disconnects": "100/h"}, SLOW],
    [{"compute": "100 ms/example", "uplink": "40 kbit/s", "downlink": "40 kbit/s"}],  # all times tie
]
# A scenario has one choice from each list.
CHOICES = [
    [
        {"server.over_selection": 1.6},
        {"server.over_selection": 2, "server.compute_per_round": "2 s"},
        {"server.over_selection": 1.3, "server.deadline": "25 s", "server.min_updates": 4} | SOON,
        {"server.over_selection": 1.5, "secure_aggregation": {"enabled": True, "threshold": 3}},
        {"server.over_selection": 2, "server.deadline": "40 s", "secure_aggregation.enabled": True},
        {"server.over_selection": 1.5, "regions": {"count": 3, "ingress": "30 kbit/s", "round_trip": "1 s"}},
        {
            "server.deadline": "20 s",
            "server.min_updates": 4,
            "regions": {"count": 2, "backhaul": "99 kbit/s"},
        },
        {"server.mode": "fedbuff"},
        {"server.mode": "fedbuff", "server.max_staleness": 1, "server.compute_per_round": "1 s"},
        {"server.mode": "fedasync"},
    ],
    [
        {},
        {},
        {"server.selector": {"kind": "uniform", "window": "2 s"}},
        {"server.selector": {"kind": "quota", "patience": "10 s"}},
        NAMED | {"server.selector": {"kind": "oort", "window": "5 s"}},
        NAMED | {"server.selector": f"{INPUTS}/plugins.py:Rotation"},
    ],
    [{}, {}, {"server.pace": "700 ms"}],
    [
        {},
        {"population.rest": "30 s"},
        {"population.size": 14},
        {"population": {"size": 2000, "check_in_interval": "80 s", "availability": "diurnal"}},
        {"population.size": 220, "population.rest": "5 s"},
        {"population.size": 12, "population.availability": str(INPUTS / "dated.csv")},
    ],
    [
        {},
        {"network.server_ingress": "60 kbit/s", "network.server_egress": "150 kbit/s"},
        {"network.tls": "1.3", "network.interrupted": "restart"},
    ],
    [
        {},
        {},
        {"outages": [{"start": "15 s", "duration": "30 s", "retry": "10 s"}]},
        {"outages": [{"start": "10 s", "duration": "60 s", "tiers": ["tier 0"]}]},
    ],
    [
        {},
        {},
        {},
        TRAINED,
        TRAINED | {"compression": {"uplink": ENTROPY, "downlink": ENTROPY[1:]}},
        TRAINED | {"compression": {"uplink": "top_k", "error_feedback": True}},
        TRAINED | {"compression": {"uplink": ENTROPY, "error_feedback": True}},
        TRAINED | NAMED | {"server.transforms": [f"{INPUTS}/plugins.py:Ledger"]},
        TRAINED | {"server.transforms": [f"{__file__}:Shorter"]},
        PRIVATE,
    ],
]
VERTICAL = {
    "population.size": 2,
    "task": {"dataset": {"kind": "vertical", "embedding": 2}, "model": {"kind": "mlp", "hidden": [2]}},
    "server": {"cohort": 2, "deadline": "14 s", "min_updates": 2},
}

VERTICAL_CHOICES = [[VERTICAL], [{}, {"compression.uplink": ENTROPY[1:]}]]


class Shorter(fedsim.Stage):
    def before_training(self, device):
        device.job.max_steps = 1 + device.job.seed % 2


def random_keys(random, folder):
    lists = VERTICAL_CHOICES if random.random() < 0.06 else CHOICES
    keys = {key: value for choices in lists for key, value in random.choice(choices).items()}
    profile = write_profile(folder, *random.choice(TIERS))
    return keys | {"seed": random.randrange(1000), "population.profile": profile}


def run_and_copy(random, folder, patch):
    """Returns the keys, the run, and its folder as it was just after some of its checkpoints."""
    copies = []
    write = Checkpoints.write

    def write_and_copy(checkpoints, part):
        write(checkpoints, part)
        copies.append(shutil.copytree(folder / "whole", folder / f"killed-{len(copies)}"))

    patch.setattr(Checkpoints, "is_due", lambda _: random.random() < 0.4 and len(copies) < 3)
    patch.setattr(Checkpoints, "write", write_and_copy)
    while not copies:
        keys = random_keys(random, folder)
        shutil.rmtree(folder / "whole", ignore_errors=True)
        try:
            run = fedsim.run(BASE, keys, out=folder / "whole")
        except fedsim.InputError:  # not all features go together
            assert not copies
    return keys, run, copies


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_a_resumed_run_equals_the_undisturbed_one(seed, tmp_path, monkeypatch):
    random = Random(seed)
    if seed % 2:
        monkeypatch.setattr("fedsim.runtime.sim.check_ins.REMEMBERED_DEVICES", 8)
    with monkeypatch.context() as patch:
        keys, whole, copies = run_and_copy(random, tmp_path, patch)
    assert_adds_up(whole)
    for folder in copies:
        resumed = fedsim.run(BASE, keys, out=folder, resume=True)
        assert resumed.attempts.equals(whole.attempts), keys
        assert resumed.rounds.drop(columns="wall_seconds").equals(whole.rounds.drop(columns="wall_seconds"))
        # The parts are sums over the log's row groups, which end wherever a checkpoint was written.
        parts = pytest.approx(whole.summary["critical_path"], abs=1e-6)
        assert resumed.summary | {"wall_seconds": 0} == whole.summary | {
            "wall_seconds": 0,
            "critical_path": parts,
        }, keys
