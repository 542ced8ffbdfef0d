"""A Dataset's random transform is drawn at each visit, from the seed."""

import random

import numpy as np
import pytest
import torch
from support import DIGITS
from torch import nn
from torch.utils.data import DataLoader, default_collate

import fedsim

KEYS = {"stop.rounds": 2, "server.cohort": 3, "training.epochs": 3, "task.examples_per_device": 6}
TEST = (np.zeros((4, 2), np.float32), np.arange(4) % 2)
SEEN = []


class Noisy(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.tensor([row, self.draw()], dtype=torch.float32), row % 2


class Watching(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("unstacked", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.unstacked += 1
            SEEN.extend(map(tuple, inputs.tolist()))
        return super().forward(inputs)


def run_on(simulate, train, keys=None, **options):
    SEEN.clear()
    return simulate(DIGITS, KEYS | (keys or {}), model=Watching, data=fedsim.Data(train, TEST), **options)


def jitter(items):
    inputs, labels = default_collate(items)
    return inputs + torch.rand(len(items), 1) * torch.tensor([0, 1]), labels


@pytest.mark.parametrize(
    "train",
    [
        Noisy(lambda: torch.rand(()).item()),
        {"a": Noisy(random.random), "b": Noisy(np.random.random)},
        DataLoader(Noisy(float), 5, collate_fn=jitter),
    ],
)
def test_each_visit_draws_anew(simulate, train):
    run_on(simulate, train)
    assert len(set(SEEN)) >= 2 * 3 * 3 * 6 and {row for row, _ in SEEN} <= set(range(12))


def test_draws_depend_on_neither_workers_nor_a_resume(simulate):
    train = Noisy(lambda: torch.rand(()).item())
    whole = run_on(simulate, train, {"run.workers": 1, "server.cohort": 12})
    first = run_on(simulate, train, {"run.workers": 3, "server.cohort": 12, "stop.rounds": 1})
    resumed = run_on(simulate, train, {"run.workers": 3, "server.cohort": 12}, out=first.folder, resume=True)
    assert resumed.summary["model_sha256"] == whole.summary["model_sha256"]


def test_a_transform_is_drawn_once_when_asked_or_when_the_seed_cannot_set_it(simulate):
    run_on(simulate, Noisy(random.random), {"task.fresh_augmentation": False})
    assert len(set(SEEN)) <= 12
    run = run_on(simulate, Noisy(np.random.default_rng(0).random))
    assert len(set(SEEN)) <= 12 and any("generator of their own" in note for note in run.summary["notes"])


def test_a_dataset_without_draws_is_still_stacked(simulate):
    run = simulate(DIGITS, KEYS, data=fedsim.Data(Noisy(float), TEST))
    assert run.summary["training_path"] == "stacked"
