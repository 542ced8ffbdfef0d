"""Datasets in the user's own files: one table, or files for each user. Hidden files are never data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedsim.errors import InputError
from fedsim.io.archives import is_hidden
from fedsim.io.names import listed
from fedsim.learning.data.pool import Examples, Pool, held_out_examples, hold_out, split
from fedsim.learning.data.readers.arrays import Joiner, array_pool, read_npz
from fedsim.learning.data.readers.cells import read_tables
from fedsim.learning.data.readers.column_roles import CombinedReading
from fedsim.learning.data.readers.tables import TablePart, encode_tables
from fedsim.scenario.learning.dataset import Columns, Folders, Tabular
from fedsim.text import counted

_SUFFIXES = (".csv", ".tsv", ".parquet", ".npz", ".csv.gz", ".tsv.gz")


def _files_in(folder: Path) -> list[Path]:
    return sorted(
        file for file in folder.rglob("*") if file.is_file() and not is_hidden(file.relative_to(folder))
    )


def data_files(folder: Path) -> list[Path]:
    return [file for file in _files_in(folder) if file.name.lower().endswith(_SUFFIXES)]


def _other_files(path: Path) -> list[str]:
    others = [file.name for file in _files_in(path) if not file.name.lower().endswith(_SUFFIXES)]
    return [f"left out {listed(others, 3)}: only CSV, TSV, Parquet and .npz files are read"] if others else []


def files_by_user(folder: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for file in data_files(folder) if folder.is_dir() else ():
        first, *deeper = file.relative_to(folder).parts
        files.setdefault(first if deeper else Path(first.removesuffix(".gz")).stem, []).append(file)
    if not files:
        raise InputError(f"{folder}: should be a folder with a CSV, Parquet or .npz file for each user")
    return files


def pool_of_users(folder: Path, choice: Columns, test_share: float, within_users: bool = False) -> Pool:
    """`within_users` holds out some examples of each user, instead of whole users."""
    owned = [(user, file) for user, own in files_by_user(folder).items() for file in own]
    form = f"{counted(len(owned), 'file')}, whose names give the users"
    if choice.column("user"):
        raise InputError(
            "task.dataset.columns.user: files' names give the users here; or use the kind `table`"
        )

    def table_parts() -> Iterator[TablePart]:
        for user, file in owned:
            yield from (TablePart(table, user) for table in read_tables(file, choice))

    def parts(examples: Examples) -> tuple[Examples, Examples]:
        if within_users and examples.users is not None:
            return split(examples, held_out_examples(examples.users, test_share))
        return hold_out(examples, test_share)

    are_arrays = [file.suffix.lower() == ".npz" for _, file in owned]
    if not any(are_arrays):
        encoded = encode_tables(table_parts, choice, path=folder)
        encoded.reading.form = form
        encoded.reading.notes += _other_files(folder)
        return encoded.pool(*parts(encoded.examples))
    if not all(are_arrays):
        raise InputError(f"{owned[are_arrays.index(False)][1]}: a table cannot go with .npz files")
    if choice.window or choice.regression is not None:
        raise InputError("task.dataset: window and regression are for tables, not .npz files")
    joiner = Joiner()
    combined = CombinedReading(folder)
    for user, file in owned:
        examples, reading = read_npz(file, choice)
        joiner.add(examples, file, user)
        combined.add(reading)
    reading = combined.reading(form)
    reading.notes += _other_files(folder)
    return replace(array_pool(*parts(joiner.joined()), test_share), reading=reading)


def load_files(choice: Tabular | Folders, test_share: float) -> Pool:
    if isinstance(choice, Folders):
        return pool_of_users(choice.path, choice, test_share)
    files = data_files(choice.path) if choice.path.is_dir() else [choice.path]

    def table_parts() -> Iterator[TablePart]:
        for file in files:
            yield from map(TablePart, read_tables(file, choice))

    encoded = encode_tables(table_parts, choice, choice.column("user"), choice.path)
    encoded.reading.notes += _other_files(choice.path)
    return encoded.pool(*hold_out(encoded.examples, test_share))
