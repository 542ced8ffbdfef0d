"""What goes with a Flower client. The client here needs no Flower."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import write_profile

from fedsim import InputError
from fedsim.learning.flower import FlowerClients

SCENARIO = {
    "population": {"size": 4},
    "server": {"cohort": 4},
    "run": {"broker": "memory"},
    "stop": {"rounds": 1},
}
STEP = np.array([0.4, 0.3, 0.2, 0.1], np.float32)


class Stepping:
    def get_parameters(self, config):
        return [np.zeros(4, np.float32)]

    def fit(self, parameters, config):
        return [parameters[0] + STEP], 10, {}


class Clients(FlowerClients):
    def client(self, partition, partitions, states):
        return Stepping()


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (
            {"compression": {"uplink": {"kind": "top_k", "share": 0.25}, "error_feedback": True}},
            "error_feedback",
        ),
        (
            {"privacy": {"clip": 1, "noise_multiplier": 1, "noise": "tree", "min_separation": 4}},
            "min_separation",
        ),
        ({"server.algorithm": "scaffold", "population.addressable": True}, "server.algorithm"),
        ({"attack": {"kind": "label_flip", "share": 0.5}}, "attack.kind"),
        ({"training.proximal": 0.1}, "training.proximal"),
    ],
)
def test_what_a_flower_client_would_ignore_is_refused(simulate, keys, named):
    with pytest.raises(InputError, match=named):
        simulate(SCENARIO, keys, client=Clients(None))


def test_a_flower_clients_update_goes_through_secure_aggregation(simulate, tmp_path):
    keys = {"secure_aggregation.enabled": True, "population.profile": write_profile(tmp_path)}
    run = simulate(SCENARIO, keys, client=Clients(None))
    assert load_file(run.folder / "model.safetensors")["0"] == pytest.approx(STEP, abs=1e-3)
    assert run.attempts.payload_up.min() > 3 * 32  # a share of a key for each of the others


def test_a_flower_clients_draws_follow_the_scenarios_seed(simulate, monkeypatch, tmp_path):
    monkeypatch.setattr(Stepping, "fit", lambda *_: ([np.random.random(4).astype(np.float32)], 10, {}))
    keys = {"population": {"size": 1, "profile": write_profile(tmp_path)}, "server.cohort": 1}
    runs = [simulate(SCENARIO, keys | {"seed": seed}, client=Clients(None)) for seed in (1, 1, 2)]
    first, again, other = (run.summary["model_sha256"] for run in runs)
    assert first == again != other
