"""Examples that are dicts: padded by batch, passed by name, and trained with the model's own loss."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import DIGITS, write_profile
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import fedsim
from fedsim.learning.objects import Objects
from fedsim.runtime.setup import set_up
from fedsim.scenario.load import load_scenario

RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(1, 9, length).tolist() for length in RANDOM.integers(2, 8, 70)]
ITEMS = [{"input_ids": text, "label": int(text[0] > 4), "remark": "words"} for text in TEXTS]


class Bag(nn.Module):
    """Padding would change its mean, were it not masked."""

    def __init__(self, smoothing=0.0):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.head = nn.Linear(4, 2)
        self.smoothing = smoothing

    def forward(self, input_ids, attention_mask, labels=None):
        mask = attention_mask[..., None]
        logits = self.head((self.embedding(input_ids) * mask).sum(1) / mask.sum(1))
        if labels is None:
            return {"logits": logits}
        return {
            "logits": logits,
            "loss": functional.cross_entropy(logits, labels, label_smoothing=self.smoothing),
        }


def one_by_one(model):
    """Each example's own output, without any padding."""
    tokens = [torch.tensor([text]) for text in TEXTS]
    labels = [torch.tensor([item["label"]]) for item in ITEMS]
    return [model(each, torch.ones_like(each), label) for each, label in zip(tokens, labels, strict=True)]


def task_of(model, data, loss=None, overrides=None):
    objects = Objects(model, data, loss)
    return set_up(load_scenario(DIGITS, (overrides or {}) | objects.overrides()), objects=objects).task


def collate(items):
    tokens = nn.utils.rnn.pad_sequence([torch.tensor(item["input_ids"]) for item in items], True, 0, "left")
    return {
        "input_ids": tokens,
        "attention_mask": tokens > 0,
        "labels": torch.tensor([each["label"] for each in items]),
    }


def test_full_batches_make_a_central_step_of_the_models_own_loss(simulate, tmp_path):
    model = Bag(smoothing=0.3)
    users = {"a": ITEMS[:10], "b": ITEMS[10:45], "c": ITEMS[45:]}
    keys = {"population": {"size": 3, "profile": write_profile(tmp_path)}, "task.examples_per_device": None}
    keys |= {"server.cohort": 3, "training.batch_size": 70, "stop.rounds": 1}
    run = simulate(DIGITS, keys, model=model, data=fedsim.Data(users, ITEMS))
    expected = copy.deepcopy(model)
    torch.stack([each["loss"] for each in one_by_one(expected)]).mean().backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    torch.testing.assert_close(load_file(run.folder / "model.safetensors"), expected.state_dict())
    loss = np.mean([each["loss"].item() for each in one_by_one(expected)])
    assert run.summary["metrics"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert any("left: remark" in note.replace("'", "") for note in run.summary["notes"])


@pytest.mark.parametrize(
    "data",
    [
        fedsim.Data(ITEMS, ITEMS),
        fedsim.Data(ITEMS, ITEMS, collate=collate),
        fedsim.Data(DataLoader(ITEMS, 8, True, collate_fn=collate), DataLoader(ITEMS, 8, collate_fn=collate)),
    ],
)
@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_scores_do_not_depend_on_padding(data, loss):
    model = Bag()
    task = task_of(model, data, loss)
    outputs = one_by_one(model)
    right = [
        each["logits"].argmax().item() == item["label"] for each, item in zip(outputs, ITEMS, strict=True)
    ]
    expected = {"loss": np.mean([each["loss"].item() for each in outputs]), "accuracy": np.mean(right)}
    assert task.evaluate(task.initial_weights) == pytest.approx(expected, rel=1e-5)


def test_an_example_is_charged_for_its_length_after_padding():
    class Dense(Bag):
        def forward(self, input_ids, attention_mask):
            return self.head(self.embedding(input_ids)).mean(1)

    costs = [
        task_of(Dense(), ITEMS, None, {"training.batch_size": size}).flops_per_example for size in (1, 64)
    ]
    per_token = 3 * 2 * 4 * 2
    assert costs[0] == pytest.approx(per_token * np.mean([len(text) for text in TEXTS]), rel=0.15)
    assert costs[1] == pytest.approx(per_token * 7)


def test_attackers_flip_the_labels_of_dicts(simulate):
    keys = {"stop.rounds": 1, "server.cohort": 3, "task.partition": "iid"}
    flipped = [item | {"label": 1 - item["label"]} for item in ITEMS]
    attack = {"attack": {"kind": "label_flip", "share": 1}}
    attacked = simulate(DIGITS, keys | attack, model=Bag, data=fedsim.Data(ITEMS, ITEMS))
    honest = simulate(DIGITS, keys, model=Bag, data=fedsim.Data(flipped, ITEMS))
    assert attacked.summary["model_sha256"] == honest.summary["model_sha256"]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (None, ITEMS, "takes one tensor, but the examples are dicts"),
        (Bag, fedsim.Data(ITEMS, label="lable"), "did you mean 'label'"),
        (Bag, fedsim.Data(ITEMS, users="who"), "no column 'who'"),
        (Bag, fedsim.Data(ITEMS, collate=len), "should return a dict"),
        (Bag, [item | {"label": "yes"} for item in ITEMS], "should hold numbers"),
        (Bag, [{"a": [1.0], "b": [2.0], "label": 1}] * 9, "use the same names"),
    ],
)
def test_mistakes_are_named(model, data, message):
    with pytest.raises(fedsim.InputError, match=message):
        task_of(model, data)


class OnlyLoss(Bag):
    def forward(self, input_ids, attention_mask, labels):
        return 10 * super().forward(input_ids, attention_mask, labels)["loss"]


class TenfoldLoss(Bag):
    def forward(self, input_ids, attention_mask, labels):
        found = super().forward(input_ids, attention_mask, labels)
        return found | {"loss": 10 * found["loss"]}


class NextToken(Bag):
    def forward(self, input_ids, attention_mask, labels):
        logits = self.embedding(input_ids) @ self.embedding.weight.T
        return {"logits": logits, "loss": functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


@pytest.mark.parametrize("model", [OnlyLoss, TenfoldLoss, NextToken])
def test_devices_and_labels_are_scored_by_the_models_own_loss(simulate, tmp_path, model):
    """Both devices take part, so their scores have no bias."""
    items = [{"input_ids": text} for text in TEXTS[:16]] if model is NextToken else ITEMS[:16]
    keys = {"population": {"size": 2, "profile": write_profile(tmp_path)}, "task.examples_per_device": None}
    keys |= {"server.cohort": 2, "stop.rounds": 2, "evaluation": {"on_devices": True, "personalized": True}}
    run = simulate(DIGITS, keys, model=model, data=fedsim.Data({"a": items[:8], "b": items[8:]}, items))
    metrics = run.summary["metrics"]
    assert metrics["device_loss_bias"] == pytest.approx(0, abs=1e-5)
    assert metrics["unpersonalized_loss"] == pytest.approx(metrics["loss"], rel=0.7)
    if model is not NextToken:
        by_label = [run.summary["groups"]["label"][str(item["label"])]["loss"] for item in items]
        assert np.mean(by_label) == pytest.approx(metrics["loss"], rel=1e-5)
