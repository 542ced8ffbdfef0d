"""Examples that are dicts, such as tokenised text, which a model takes as `model(**batch)`.

Only their labels are read into arrays. The pool's inputs are the keys of the items, which stay with the user.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from fedsim.errors import InputError, suggest
from fedsim.io.reading import Reading
from fedsim.learning.data.items import Collate, DictForm, Items
from fedsim.learning.data.padding import TOKENS, collated, padded
from fedsim.learning.data.pool import IGNORED, Array, Examples, HoldOut, Pool, make_pool
from fedsim.learning.data.readers.torch_data import chosen_rows
from fedsim.learning.data.schema import Schema, numbered_classes
from fedsim.learning.objects import Data, call_users

_GROUP = 256


def _opened(source: Any, data: Data, origin: str) -> tuple[Any, Collate | None, Array]:
    """The dataset, what makes its batches, and the rows to take."""
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError(
            f"{origin}: examples that are dicts need a dataset with a length; pass list(dataset)"
        )
    if not isinstance(source, DataLoader):
        return dataset, data.collate, np.arange(len(dataset))
    own = None if source.collate_fn is default_collate else source.collate_fn
    return dataset, data.collate or own, chosen_rows(source, origin)


def _is_numbers(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # lists of several lengths
        return False


def _left(item: Any, collate: Collate | None, data: Data) -> list[str]:
    if not isinstance(item, Mapping):
        return []
    for name in data.features or ():
        if name not in item:
            raise InputError(f"task.dataset: has no column {name!r}; {suggest(name, list(item))}")
    # A function of the user's may tokenise text, but those of transformers fail on it.
    takes_text = collate is not None and not type(collate).__module__.startswith("transformers.")
    wanted = data.features or [name for name in item if takes_text or _is_numbers(item[name])]
    user = data.users if isinstance(data.users, str) else None
    return [
        name for name in item if name not in (data.label, "labels") and (name not in wanted or name == user)
    ]


def _form(item: Any, collate: Collate | None, data: Data) -> tuple[DictForm, list[str]]:
    """Also gives the keys of a batch."""
    form = DictForm(None, left=_left(item, collate, data))
    names = list(collated([item], collate, form))
    label = next((name for name in (data.label, "labels") if name in names), None)
    if label is None and data.label != "label":
        raise InputError(f"task.dataset: has no column {data.label!r}; {suggest(data.label, names)}")
    if label is None and TOKENS in names:
        return replace(form, label="labels", copies_tokens=True), names
    return replace(form, label=label), names


def _labels(items: list[Any], collate: Collate | None, form: DictForm, origin: str) -> list[Array]:
    if form.label is None:
        return [np.zeros((), np.int64)] * len(items)
    labels = np.asarray(collated(items, collate, form)[form.label])
    if labels.shape[:1] != (len(items),):
        raise InputError(f"{origin}: `collate` should give one row of labels for each item")
    if not np.isfinite(labels).all():
        raise InputError(f"{origin}: has labels that are not finite")
    return list(labels)


class _Reader:
    def __init__(self, data: Data) -> None:
        self.items = Items()
        self.names: list[str] = []
        self.labels: dict[int, Array] = {}
        """By key. They are padded to one length once all are known."""
        self._data = data

    def _read_one(self, source: Any, origin: str, users: Any) -> tuple[Array, Array | None]:
        dataset, collate, rows = _opened(source, self._data, origin)
        keys = self.items.add(dataset, collate)[rows]
        is_column = isinstance(users, str)
        owners: list[Any] = []
        for start in range(0, len(keys), _GROUP):
            group = keys[start : start + _GROUP]
            items = self.items.read(group)
            if self.items.dicts is None:
                self.items.dicts, self.names = _form(items[0], collate, self._data)
            self.labels.update(
                zip(group.tolist(), _labels(items, collate, self.items.dicts, origin), strict=True)
            )
            owners += [item[users] for item in items if users in item] if is_column else []
        if is_column or users is None:
            return keys, np.array([str(np.asarray(each).item()) for each in owners]) if owners else None
        if len(users) != len(dataset):
            raise InputError(f"{origin}: `users` should name the user of each of {len(dataset):,} examples")
        return keys, np.asarray(users).astype(str)[rows]

    def read(self, source: Any, origin: str, users: Any) -> tuple[Array, Array | None]:
        """The keys of the examples, and their users."""
        read = partial(call_users, f"{origin}: cannot read it", self._read_one)
        if not isinstance(source, Mapping):
            return read(source, origin, users)
        parts = [read(own, f"{origin}, user {user}", None)[0] for user, own in source.items()]
        return np.concatenate(parts), np.repeat([str(user) for user in source], [len(each) for each in parts])


def _schema(labels: Array, form: DictForm) -> Schema:
    if form.label is None or labels.dtype.kind == "f":
        return Schema((), None, labels.shape[1:])
    return Schema((), numbered_classes(int(labels.max(initial=0)) + 1), labels.shape[1:])


def _reading(names: list[str], form: DictForm, user: str | None) -> Reading:
    columns = {"user": user, "label": TOKENS if form.copies_tokens else form.label}
    return Reading(
        Path("task.dataset"),
        {role: name for role, name in columns.items() if name},
        left=[name for name in form.left if name != user],
        form=f"dicts with the inputs {', '.join(name for name in names if name != form.label)}",
    )


def dict_pool(data: Data, hold_out: HoldOut) -> Pool:
    reader = _Reader(data)
    user = data.users if isinstance(data.users, str) else None
    sources = {"task.dataset": data.train, "the test data": data.test, "the validation data": data.validation}
    found = [
        None if source is None else reader.read(source, origin, data.users if source is data.train else user)
        for origin, source in sources.items()
    ]
    form = reader.items.dicts
    if form is None:
        raise InputError("task.dataset: has no examples")
    known = np.array(sorted(reader.labels))
    labels = padded(form.label or "", [reader.labels[key] for key in known.tolist()], IGNORED)
    train, test, validation = (
        each and Examples(each[0], labels[np.searchsorted(known, each[0])], each[1]) for each in found
    )
    assert train is not None
    if user and train.users is None and not isinstance(data.train, Mapping):
        raise InputError(f"task.dataset: has no column {user!r} of users")
    if test is None and train.users is None and len(np.unique(train.inputs)) < len(train):
        raise InputError("task.dataset: its sampler repeats rows, so held-out examples would train too")
    if test is None:
        train, test = hold_out(train)
    reading = _reading(reader.names, form, user)
    return make_pool(
        train, test, _schema(labels, form), reading=reading, items=reader.items, validation=validation
    )
