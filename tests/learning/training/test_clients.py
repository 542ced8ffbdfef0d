"""Own clients, the local optimisers, and personal and narrow models, against plain loops."""

import copy
import runpy
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import DIGITS, ROOT, write_profile
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

import fedsim
from fedsim.learning.evaluation.central import train_centrally
from fedsim.results.report.tables import headline
from fedsim.runtime.setup import set_up
from fedsim.scenario.load import load_scenario

METHODS = ROOT / "examples/methods"
GENERATOR = torch.Generator().manual_seed(0)
USERS = {
    str(user): (torch.randn(count, 64, generator=GENERATOR), torch.arange(count) % 10)
    for user, count in enumerate((10, 15, 20, 25))
}
ROUNDS = 3
SLOW = {"compute": "1 MFLOP/s"}


def example(name):
    return runpy.run_path(str(METHODS / f"{name}.py"))


def small():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


@pytest.fixture
def federate(simulate, tmp_path):
    """Every device takes part in every round, with two steps on all of its examples."""

    def run(keys=None, **options):
        scenario = {
            "population": {
                "size": 4,
                "profile": write_profile(tmp_path, SLOW, SLOW),
                "check_in_interval": "1 ms",
            },
            "training": {"epochs": 2, "batch_size": 100},
            "server": {"cohort": 4},
            "run": {"broker": "memory"},
            "stop": {"rounds": ROUNDS},
        }
        return simulate(scenario, keys, data=fedsim.Data(USERS, USERS["0"]), **{"model": small()} | options)

    return run


def plain_loop(model, train, users=USERS):
    """FedAvg. `train` gets a copy of the model, the examples and the user."""
    for _ in range(ROUNDS):
        trained = []
        for user, (inputs, labels) in users.items():
            trained.append(copy.deepcopy(model))
            train(trained[-1], inputs, labels, user)
        counts = torch.tensor([len(labels) for _, labels in users.values()]) / sum(
            len(y) for _, y in users.values()
        )
        states = [each.state_dict() for each in trained]
        model.load_state_dict(
            {
                key: sum(share * state[key] for share, state in zip(counts, states, strict=True))
                for key in states[0]
            }
        )
    return model


def descend(model, loss_of, optimizer=None, steps=2, clip=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def assert_weights(run, model, skip="head"):
    found = load_file(run.folder / "model.safetensors")
    for name, tensor in model.state_dict().items():
        if not name.startswith(skip):
            torch.testing.assert_close(found[name], tensor, atol=3e-5, rtol=1e-3)


def compute_seconds(run):
    return (run.attempts.trained - run.attempts.downloaded).sum()


@pytest.mark.parametrize(
    ("keys", "make", "path"),
    [
        (
            {"optimizer": "adam", "weight_decay": 0.1},
            lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
            "stacked",
        ),
        (
            {"optimizer": "adamw", "weight_decay": 0.1},
            lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
            "stacked",
        ),
        (
            {"optimizer": {"kind": "torch.optim:RMSprop", "eps": 0.01}},
            lambda p: torch.optim.RMSprop(p, 0.01, eps=0.01),
            "plain",
        ),
        ({"optimizer": torch.optim.Adadelta}, lambda p: torch.optim.Adadelta(p, 0.01), "plain"),
        ({"clip_norm": 0.2}, lambda p: torch.optim.SGD(p, 0.01), "plain"),
        ({"epochs": 1, "steps": 5}, lambda p: torch.optim.SGD(p, 0.01), "stacked"),
    ],
)
def test_local_optimisers_are_torchs(federate, keys, make, path):
    run = federate({f"training.{key}": value for key, value in (keys | {"learning_rate": 0.01}).items()})

    def train(model, inputs, labels, _):
        settings = (make(model.parameters()), keys.get("steps", 2), keys.get("clip_norm"))
        descend(model, lambda: cross_entropy(model(inputs), labels), *settings)

    assert run.summary["training_path"] == path
    assert_weights(run, plain_loop(small(), train))


def test_the_rate_of_each_round_is_in_the_metrics(federate):
    schedule = {"kind": "step", "every": 3, "factor": 0.5}
    run = federate({"training.warm_up": 2, "training.schedule": schedule, "stop.rounds": 5})
    assert run.metrics.query("metric == 'learning_rate'").value.tolist() == [0.05, 0.1, 0.1, 0.05, 0.05]


def test_fedsam_has_a_plain_loops_weights_and_takes_twice_the_time(federate):
    def train(model, inputs, labels, _):
        for _ in range(2):
            uphill = copy.deepcopy(model)
            gradients = torch.autograd.grad(cross_entropy(model(inputs), labels), model.parameters())
            vector = nn.utils.parameters_to_vector(gradients)
            moved = nn.utils.parameters_to_vector(model.parameters()) + 0.05 * vector / vector.norm()
            nn.utils.vector_to_parameters(moved.detach(), uphill.parameters())
            gradients = torch.autograd.grad(cross_entropy(uphill(inputs), labels), uphill.parameters())
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.data -= 0.1 * gradient

    run = federate(client=example("fedsam")["FedSam"]())
    assert_weights(run, plain_loop(small(), train))
    assert compute_seconds(run) == pytest.approx(2 * compute_seconds(federate()), rel=0.01)


def test_moon_has_a_plain_loops_weights_and_resumes(federate):
    last = {}

    def train(model, inputs, labels, user):
        toward, away = (each[:-1](inputs).detach() for each in (model, last.get(user, model)))

        def loss():
            near, far = ((cosine_similarity(model[:-1](inputs), each) / 0.5).exp() for each in (toward, away))
            return cross_entropy(model(inputs), labels) - (near / (near + far)).log().mean()

        descend(model, loss)
        last[user] = model

    moon = example("moon")["Moon"]()
    run = federate(client=moon)
    assert_weights(run, plain_loop(small(), train))
    assert run.metrics.query("metric == 'contrast'").value.between(0.1, 1).sum() == ROUNDS
    assert compute_seconds(run) > 1.5 * compute_seconds(federate())
    half = federate({"stop.rounds": 2}, client=moon)
    assert (
        federate(client=moon, out=half.folder, resume=True).summary["model_sha256"]
        == run.summary["model_sha256"]
    )


def test_fedpers_head_stays_on_the_device(federate):
    fedper = example("fedper")
    start = fedper["model"]()
    heads = {}
    initial = copy.deepcopy(start.head.state_dict())

    def train(model, inputs, labels, user):
        model.head.load_state_dict(heads.get(user, initial))
        descend(model, lambda: cross_entropy(model(inputs), labels))
        heads[user] = model.head.state_dict()

    run = federate(fedper["KEYS"] | {"task.local_test_share": 0}, model=start)
    assert_weights(run, plain_loop(copy.deepcopy(start), train))
    assert set(run.attempts.payload_down) == {4 * (64 * 64 + 64)}


def test_with_local_tensors_devices_are_scored_on_examples_that_they_hold_out(federate):
    """The labels are noise, which a head learns by heart."""
    keys = {"task.local": ["2.*"], "training.epochs": 60, "training.learning_rate": 0.3}
    run = federate(keys)
    assert sorted(set(run.attempts.examples)) == [8, 12, 16, 20]
    assert run.summary["metrics"]["train_loss"] < 0.2
    assert run.summary["accuracy"] == run.summary["metrics"]["personal_accuracy"] < 0.4


@pytest.mark.parametrize(
    ("keys", "options"), [({"task.local": ["2.*"]}, {}), ({"task.widths": {"tier 0": 0.1}}, {"model": None})]
)
def test_models_that_differ_between_devices_are_not_taken_for_a_bias_of_selection(federate, keys, options):
    metrics = federate(keys | {"evaluation.on_devices": True, "stop.rounds": 2}, **options).summary["metrics"]
    assert "device_loss" in metrics
    assert "device_loss_bias" not in metrics


def test_personal_scores_are_not_passed_off_as_the_test_sets(federate):
    personal, shared = (federate({"task.local": local, "stop.rounds": 1}) for local in (["2.*"], []))
    assert "personal accuracy" in [label for _, label in headline(personal)]
    assert "devices' own examples" in fedsim.compare([personal, shared]).caption
    assert "devices' own examples" not in fedsim.compare([shared]).caption


def test_central_training_refuses_local_tensors():
    task = set_up(load_scenario(DIGITS, {"task.local": ["3.*"]})).task
    with pytest.raises(fedsim.InputError, match="no devices to keep tensors on"):
        next(train_centrally(task, 1, 1, 32, 0.01))


def test_a_backdoor_is_not_scored_on_a_model_without_its_local_tensors(federate):
    run = federate({"task.local": ["2.*"], "attack": {"kind": "backdoor", "share": 0.5}, "stop.rounds": 1})
    assert "backdoor_success" not in run.summary["metrics"]
    assert any(note.endswith("left out: the backdoor's success.") for note in run.summary["notes"])


QUICK_SILOS = {"run.broker": "memory", "run.export_onnx": False, "task.examples_per_device": 10}


def test_silos_may_keep_local_tensors(simulate):
    run = simulate("silos", QUICK_SILOS | {"task.local": ["3.*"], "stop.rounds": 1})
    assert run.summary["accuracy"] == run.summary["metrics"]["personal_accuracy"]
    assert run.silos.empty


def test_a_client_knows_its_tier_and_remembers_in_the_simulators_own_measurements(simulate):
    class Counting(fedsim.Client):
        def train(self, model, batches, device):
            assert device.tier
            assert device.round == 1 or device.memory["round"] == device.round - 1
            device.memory["round"] = device.round

    keys = QUICK_SILOS | {"evaluation.personalized": True, "stop.rounds": 2}
    run = simulate("silos", keys, client=Counting())
    assert run.silos.alone.equals(run.silos.federated)


def test_heterofl_averages_each_value_over_the_models_that_have_it(federate):
    make = example("heterofl")["Model"]
    start = make()

    def build(width=1.0):
        return copy.deepcopy(start) if width == 1 else make(width)

    run = federate({"task.widths": {"tier 0": 0.25}}, model=build)
    widths = run.attempts.groupby("user").tier.first().map({"tier 0": 0.25, "tier 1": 1.0})
    state = copy.deepcopy(start.state_dict())
    for _ in range(ROUNDS):
        sums, counts = ({name: torch.zeros_like(each) for name, each in state.items()} for _ in range(2))
        for user, (inputs, labels) in USERS.items():
            model = make(widths[user])
            corners = {name: tuple(map(slice, each.shape)) for name, each in model.state_dict().items()}
            model.load_state_dict({name: state[name][corner] for name, corner in corners.items()})
            descend(model, lambda: cross_entropy(model(inputs), labels))  # noqa: B023
            for name, tensor in model.state_dict().items():
                sums[name][corners[name]] += len(labels) * tensor
                counts[name][corners[name]] += len(labels)
        state = {name: sums[name] / counts[name] for name in state}
    start.load_state_dict(state)
    assert_weights(run, start)
    attempts = run.attempts.assign(each=lambda rows: (rows.trained - rows.downloaded) / rows.examples)
    narrow, whole = (rows for _, rows in attempts.groupby("tier"))
    assert set(narrow.payload_down) == set(narrow.payload_up) == {4 * (75 * 32 + 10)}
    assert set(whole.payload_down) == {4 * (75 * 128 + 10)}
    assert narrow.each.mean() == pytest.approx(whole.each.mean() / 4, rel=0.01)


class Noisy(fedsim.Client):
    def train(self, model, batches, device):
        super().train(model, batches, device)
        device.memory["visits"] = device.memory.get("visits", 0) + 1
        model[0].bias.data += 0.01 * torch.randn(32) * device.memory["visits"]
        return {"visits": device.memory["visits"], "round": device.round}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"server": {"mode": "fedbuff", "buffer": 2, "concurrency": 3}},
        {"secure_aggregation.enabled": True},
        {"compression": {"uplink": "top_k", "error_feedback": True}},
    ],
)
def test_a_client_that_draws_and_remembers_repeats_with_any_workers(federate, keys):
    one, many = (federate(keys | {"run.workers": count}, client=Noisy()) for count in (1, 3))
    assert one.summary["model_sha256"] == many.summary["model_sha256"]
    visits = one.metrics.query("metric == 'visits'").value.tolist()
    assert all(before <= after for before, after in pairwise(visits))
    assert "server" in keys or visits == pytest.approx([1, 2, 3], abs=0.01)


def test_a_clients_metrics_never_stand_in_for_the_runs_own(federate):
    class Reporting(fedsim.Client):
        def train(self, model, batches, device):
            return {"epsilon": 0.5, "learning_rate": 3}

    summary = federate({"stop.rounds": 1}, client=Reporting()).summary
    assert summary["epsilon"] is None
    assert summary["metrics"]["learning_rate"] == 0.1
    assert (summary["metrics"]["train_epsilon"], summary["metrics"]["train_learning_rate"]) == (0.5, 3)


def test_the_base_client_is_the_built_in_training(federate):
    run = federate(client=fedsim.Client())
    assert run.summary["training_path"] == "stacked"
    assert run.summary["model_sha256"] == federate().summary["model_sha256"]


def test_a_stated_cost_sets_the_clock(federate):
    client = fedsim.Client()
    client.flops_per_example = 1e5
    assert compute_seconds(federate(client=client)) == pytest.approx(ROUNDS * 2 * 70 * 0.1)


def test_a_stage_is_an_object_knows_the_layout_and_may_set_each_devices_base(federate):
    class Shift(fedsim.Stage):
        def before_training(self, device):
            device.base = device.base.copy()
            device.base[self.layout.slices["2.bias"]][device.job.device] += 3

    def train(model, inputs, labels, user):
        model[2].bias.data[devices[user]] += 3
        descend(model, lambda: cross_entropy(model(inputs), labels))
        model[2].bias.data[devices[user]] -= 3

    run = federate({"server.transforms": [Shift()]})
    devices = run.attempts.groupby("user").device.first()
    assert_weights(run, plain_loop(small(), train))
    assert run.scenario.server.transforms[0].kind == "passed:Shift"


def test_a_module_that_the_script_has_imported_is_not_imported_again(federate, tmp_path, monkeypatch):
    text = "import fedsim\nBUILT = []\nclass Mine(fedsim.Stage):\n"
    text += "    def __init__(self):\n        BUILT.append(1)\n"
    (tmp_path / "imported_once.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("imported_once")
    federate({"server.transforms": [f"{tmp_path}/imported_once.py:Mine"]})
    assert sys.modules.pop("imported_once") is module
    assert module.BUILT


class Ditto(fedsim.Client):
    def train(self, model, batches, device):
        super().train(copy.deepcopy(model), batches, device)
        super().train(model, batches, device)


SCAFFOLD = {"server.algorithm": "scaffold", "population.addressable": True}


def test_the_steps_of_a_personal_copy_do_not_count_for_scaffold(federate):
    built_in = small()
    built_in.load_state_dict(load_file(federate(SCAFFOLD).folder / "model.safetensors"))
    assert_weights(federate(SCAFFOLD, client=Ditto()), built_in)


class FirstLayer(fedsim.Client):
    def train(self, model, batches, device):
        optimizer = device.optimizer(model[0])
        for batch in batches:
            descend(model, lambda: device.loss(model, batch), optimizer, steps=1)  # noqa: B023


def test_the_optimiser_of_a_part_has_the_proximal_term(federate):
    def train(model, inputs, labels, _):
        start = nn.utils.parameters_to_vector(model[0].parameters()).detach()

        def loss():
            distance = nn.utils.parameters_to_vector(model[0].parameters()) - start
            return cross_entropy(model(inputs), labels) + 5 / 2 * distance.square().sum()

        descend(model, loss, torch.optim.SGD(model[0].parameters(), 0.1))

    assert_weights(federate({"training.proximal": 5}, client=FirstLayer()), plain_loop(small(), train))


class WithTorchsOptimizer(fedsim.Client):
    def train(self, model, batches, device):
        batch = next(iter(batches))
        descend(model, lambda: device.loss(model, batch))


class Unfreezing(fedsim.Client):
    def train(self, model, batches, device):
        super().train(model.requires_grad_(True), batches, device)


def with_frozen_base():
    model = small()
    model[0].requires_grad_(False)
    return model


class Broken(fedsim.Client):
    def train(self, model, batches, device):
        return np.zeros(3)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({}, {"client": Broken()}, "should return nothing, or numbers by name"),
        (SCAFFOLD, {"client": WithTorchsOptimizer()}, "leave out the correction"),
        ({"training.proximal": 1}, {"client": WithTorchsOptimizer()}, "leave out training.proximal"),
        ({}, {"client": Unfreezing(), "model": with_frozen_base}, "unfreezes 0.weight"),
        ({}, {"client": object()}, "should be a fedsim.Client"),
        ({"task.local": ["head.*"]}, {}, "no tensor is named like 'head"),
        (
            {"task.local": ["2.*"], "privacy": {"clip": 1, "noise_multiplier": 1}, "stop.accuracy": 0.5},
            {},
            "not sent under privacy",
        ),
        ({"task.local": ["*"]}, {}, "no parameter to federate"),
        ({"task.widths": {"tier 0": 0.5}}, {}, "takes `width`"),
        (
            {"task.widths": {"tier 0": 0.5}, "compression.uplink": "quantize"},
            {},
            "cannot go with compression",
        ),
        ({"training.steps": 3}, {}, "epochs or steps"),
        ({"training.optimizer": "adam", "training.momentum": 0.9}, {}, "momentum is SGD's"),
    ],
)
def test_mistakes_are_named_before_the_run(federate, keys, options, message):
    with pytest.raises(fedsim.InputError, match=message):
        federate(keys, **options)


def test_the_methods_are_short():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in METHODS.glob("*.py")}
    assert len(lengths) == 4
    assert max(lengths.values()) < 40


class Scaled(fedsim.Client):
    def __init__(self, factor=1.0):
        self.factor = factor

    def train(self, model, batches, device):
        return {"factor": self.factor}


def test_a_passed_clients_argument_reaches_its_class_and_is_refused_by_an_instance(simulate):
    keys = {"training.client.factor": 3, "stop.rounds": 1}
    summary = simulate(DIGITS, keys, client=Scaled).summary
    assert summary["metrics"]["factor"] == 3
    assert any("changed no weight" in note for note in summary["notes"])
    with pytest.raises(fedsim.InputError, match="built already, so it takes no factor"):
        simulate(DIGITS, keys, client=Scaled())


def test_a_client_whose_method_has_another_name_does_not_pass_for_fedavg(simulate):
    class Misnamed(fedsim.Client):
        def fit(self, model, batches, device):
            pass

    with pytest.raises(fedsim.InputError, match="Misnamed has no train"):
        simulate(DIGITS, client=Misnamed())


@pytest.mark.parametrize(("client", "is_noted"), [(WithTorchsOptimizer, True), (Ditto, False)])
def test_keys_that_a_clients_own_optimizer_ignores_are_named(simulate, client, is_noted):
    keys = {"training.momentum": 0.5, "stop.rounds": 1}
    notes = simulate(DIGITS, keys, client=client()).summary["notes"]
    assert any("ignores training.momentum" in note for note in notes) == is_noted
