"""Data as Python objects, and how users become devices."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from support import DIGITS
from torch.utils.data import DataLoader, TensorDataset

from fedsim import Data, InputError
from fedsim.learning.data import spool
from fedsim.learning.data.device_data import deal
from fedsim.learning.data.inspection import measure_skew
from fedsim.learning.data.own_data import own_pool
from fedsim.learning.objects import Objects
from fedsim.runtime.setup import set_up
from fedsim.scenario.load import load_scenario
from fedsim.world.population.population import Population

OWNERS = np.random.default_rng(0).permutation(np.repeat(np.arange(10), np.arange(1, 11)))
INPUTS = np.stack([OWNERS, np.arange(len(OWNERS))], 1).astype(float)
LABELS = OWNERS % 2
FRAME = pd.DataFrame({"a": INPUTS[:, 0], "b": INPUTS[:, 1], "label": LABELS, "who": OWNERS})


@pytest.fixture
def datasets(monkeypatch):
    for switch in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(switch, "1")
    return pytest.importorskip("datasets")


def by_user():
    return own_pool(Data((INPUTS, LABELS), users=OWNERS), 0.2)


def assert_same(pool, expected):
    for name in ("inputs", "labels", "test_inputs", "test_labels"):
        np.testing.assert_array_equal(getattr(pool, name), getattr(expected, name), strict=True)
    assert pool.users.names == expected.users.names


def dealt(pool, overrides):
    scenario = load_scenario(DIGITS, {"server.cohort": 1, "task.examples_per_device": None} | overrides)
    return deal(pool, scenario, Population(scenario))


def test_every_form_gives_the_same_pool():
    dataset = TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS))
    for data in (
        Data(dataset, users=OWNERS),
        Data(DataLoader(dataset, 4, shuffle=True), users=list(OWNERS)),
        Data(list(zip(INPUTS, LABELS, strict=True)), users=OWNERS),
        {user: (INPUTS[user == OWNERS], LABELS[user == OWNERS]) for user in range(10)},
        Data(FRAME, users="who"),
    ):
        assert_same(own_pool(data, 0.2), by_user())


def test_hugging_face_columns_vectors_and_selections(datasets):
    assert_same(own_pool(Data(datasets.Dataset.from_pandas(FRAME), users="who"), 0.2), by_user())
    vectors = datasets.Dataset.from_dict({"x": INPUTS[::-1], "label": LABELS[::-1], "who": OWNERS[::-1]})
    turned = vectors.select(range(len(OWNERS) - 1, -1, -1)).with_format("torch")
    assert_same(own_pool(Data(turned, users="who"), 0.2), by_user())
    tokens = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 5, "labels": [[2, -100]] * 5})
    assert own_pool(Data(tokens, label="labels"), 0.2).labels.tolist() == [[2, -100]] * 4


def test_hugging_face_images_splits_and_class_names(datasets):
    from PIL import Image

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["x", "y", "z"]))
    images = [Image.new("RGB", (4, 2), (255, 0, 51))] * 3
    part = datasets.Dataset.from_dict({"image": images, "label": [2, 1, 2]}, features)
    pool = own_pool(datasets.DatasetDict(train=part, test=part.select([1])), 0.2)
    assert pool.inputs.shape == (3, 3, 2, 4) and pool.inputs[0, :, 0, 0] == pytest.approx([1, 0, 0.2])
    assert (pool.labels.tolist(), pool.test_labels.tolist()) == ([2, 1, 2], [1])
    assert pool.schema.classes == ["x", "y", "z"]


def test_the_user_may_say_what_whole_numbers_mean():
    assert own_pool(Data((INPUTS, LABELS), regression=True), 0.2).classes is None
    assert own_pool(Data((INPUTS, LABELS * 1.0), regression=False), 0.2).classes == 2


def test_large_data_stays_on_disk(monkeypatch):
    expected = by_user()
    monkeypatch.setattr(spool, "MEMORY_BYTES", 20)
    monkeypatch.setattr(spool, "_PIECE_BYTES", 30)
    pool = own_pool(Data(TensorDataset(torch.tensor(INPUTS), torch.tensor(LABELS)), users=OWNERS), 0.2)
    assert isinstance(pool.inputs, np.memmap) and isinstance(pool.test_inputs, np.memmap)
    assert_same(pool, expected)
    inputs, _ = dealt(pool, {})[0].load(3)
    assert inputs.flags.writeable and len(set(inputs[:, 0])) == 1


def test_held_out_users_never_train_whatever_the_order_of_rows():
    pool = by_user()
    turned = own_pool(Data((INPUTS[::-1], LABELS[::-1]), users=OWNERS[::-1]), 0.2)
    assert len(pool.test_users.names) == 2 and pool.test_users.names == turned.test_users.names
    assert not set(pool.inputs[:, 0]) & set(pool.test_inputs[:, 0])
    assert len(pool.labels) + len(pool.test_labels) == len(OWNERS)
    with pytest.raises(InputError, match="only one user"):
        own_pool({"me": (INPUTS, LABELS)}, 0.2)


def test_each_device_holds_one_whole_user():
    pool = by_user()
    data, notes = dealt(pool, {"population.size": 8})
    held = [data.load(device)[0] for device in range(8)]
    assert all(len(rows) == rows[0, 0] + 1 and len(set(rows[:, 0])) == 1 for rows in held)
    assert sorted(np.concatenate(held)[:, 1]) == sorted(pool.inputs[:, 1])
    assert "different one of the 8" in notes[0]


def test_a_million_devices_reuse_users_equally_and_say_so():
    data, notes = dealt(by_user(), {"population.size": 10**6, "task.examples_per_device": 3})
    assert "about 125,000 devices" in notes[0]
    held = [data.load(device)[0] for device in range(10**6 - 80, 10**6)]
    assert set(Counter(rows[0, 0] for rows in held).values()) == {10}
    assert all(len(set(rows[:, 1])) == len(rows) == min(3, rows[0, 0] + 1) for rows in held)
    assert len({rows.tobytes() for rows in held}) > 20


def test_skew_tells_users_from_a_shuffle():
    owners = np.repeat(np.arange(10), 200)
    points = (owners[:, None] * 1.0, owners % 2)
    pool = own_pool(Data(points, points, owners), 0.2)
    natural, shuffled = (
        measure_skew(pool, dealt(pool, {"population.size": 10, "task.partition": partition})[0], 10, 0)
        for partition in (None, "iid")
    )
    assert natural.distances.tolist() == [0.5] * 10
    assert max(natural.shuffled_distances.max(), shuffled.distances.max()) < 0.12


def test_a_test_set_without_users_makes_no_claim_about_them():
    objects = Objects(dataset=Data(FRAME, FRAME.drop(columns="who"), users="who"))
    setup = set_up(load_scenario(DIGITS, objects.overrides()), objects=objects)
    assert setup.task.pool.test_users is None and len(setup.task.test_labels) == len(FRAME)
    assert not any("held-out" in note for note in setup.notes())
