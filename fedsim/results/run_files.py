"""The files of a run that has ended, as the analysis and the report read them.

It knows nothing of either, and reads nothing outside the folder. A damaged file raises `InputError` by name.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedsim.errors import InputError
from fedsim.results.attempt_log import TEXTS
from fedsim.results.folder import FORMAT
from fedsim.scenario.files import read_toml
from fedsim.scenario.load import load_stored_scenario
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import validate
from fedsim.scenario.world.profile import Profile

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, Any]
SAMPLED_ATTEMPTS = 100_000
Result = TypeVar("Result")


@lru_cache(maxsize=16)
def _categories(*names: str) -> "pd.CategoricalDtype":
    import pandas as pd

    return pd.CategoricalDtype(pd.Index(names, object))


def _values(column: pa.ChunkedArray) -> Any:
    if not pa.types.is_dictionary(column.type):
        return column.to_numpy()
    import pandas as pd

    texts = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    codes = texts.indices.fill_null(-1) if texts.null_count else texts.indices
    names = _categories(*texts.dictionary.to_pylist())
    return pd.Categorical.from_codes(codes.to_numpy(), dtype=names, validate=False)


class RunFiles:
    """The tables are pandas data frames, each read when it is first used."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        if self.folder.is_file():  # the report, or another of the run's files
            self.folder = self.folder.parent
        if not (self.folder / "summary.json").exists():
            raise InputError(f"{folder} is not the folder of a run that has ended: it has no summary.json")
        self.summary: dict[str, Any] = self.read_json("summary")
        if not isinstance(self.summary, dict) or not isinstance(self.summary.get("format"), int):
            raise InputError(f"{folder} is not a run folder: its summary.json was not written by fedsim")
        if self.summary["format"] > FORMAT:
            raise InputError(f"{folder} was written by a newer fedsim")
        self._analyses: dict[Callable[[Self], Any], Any] = {}

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.summary['status']}, {self.summary['rounds']} rounds>"

    def cached(self, analyse: Callable[[Self], Result]) -> Result:
        """`analyse(self)`, computed once."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        return self._analyses[analyse]

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self.folder / name
        try:
            yield path
        except FileNotFoundError:
            raise InputError(f"{path} is missing") from None
        except (OSError, ValueError, pa.ArrowException) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    @contextmanager
    def _log(self, **options: Any) -> Iterator[pq.ParquetFile]:
        with (
            self._reading("attempts.parquet") as path,
            pq.ParquetFile(path, page_checksum_verification=True, pre_buffer=False, **options) as file,
        ):
            yield file

    def read_json(self, name: str) -> Any:
        """None if the run has no such file."""
        if not (self.folder / f"{name}.json").exists():
            return None
        with self._reading(f"{name}.json") as path:
            return json.loads(path.read_bytes())

    def _csv(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        with self._reading(f"{name}.csv") as path:
            return pd.read_csv(path, engine="pyarrow")

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def deployed(self) -> bool:
        return bool(self.summary.get("deployed"))

    @property
    def clock(self) -> str:
        return "wall time" if self.deployed else "virtual time"

    @property
    def scored_on(self) -> str:
        """The word before "accuracy" or "loss". With local tensors, each device scores its own model."""
        return "personal" if self.scenario.task.local else "test"

    @cached_property
    def scenario(self) -> Scenario:
        return load_stored_scenario(self.folder / "scenario.toml")

    @cached_property
    def profile(self) -> Profile:
        """As the run used it. The link traces and tables that it names need not exist any more."""
        path = self.folder / "profile.toml"
        return validate(Profile, read_toml(path), str(path), self.folder, stored=True)

    @cached_property
    def rounds(self) -> "pd.DataFrame":
        """A row for each round, with its time, updates, bytes, loss and accuracy."""
        return self._csv("rounds")

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        return self._csv("metrics")

    @cached_property
    def closings(self) -> "pd.DataFrame":
        return self._csv("closings")

    @cached_property
    def turned_away(self) -> "pd.DataFrame":
        """The check-ins that were turned away over time, and their cost. Empty for a deployment."""
        import pandas as pd

        return self._csv("turned_away") if self.summary.get("turned_away") else pd.DataFrame()

    @cached_property
    def link_load(self) -> "pd.DataFrame":
        """The bytes and the peak rate of the shared links over time. Empty where they were not metered."""
        import pandas as pd

        return self._csv("link_load") if self.summary.get("links_metered") else pd.DataFrame()

    @cached_property
    def silos(self) -> "pd.DataFrame":
        """Empty unless each silo was scored with the federated model and with one of its own."""
        import pandas as pd

        if not (self.folder / "silos.csv").exists():
            return pd.DataFrame()
        with self._reading("silos.csv") as path:
            return pd.read_csv(path, converters={"silo": str})

    @cached_property
    def attempts(self) -> "pd.DataFrame":
        """A row for each attempt, with its device, times, outcome, bytes and energy."""
        with self._log() as file:
            return file.read().to_pandas()

    @cached_property
    def attempt_parts(self) -> np.ndarray:
        """A row for each part of the log: its attempts, their first check-in and their last end."""
        with self._log() as file:
            metadata = file.metadata
            columns = [metadata.schema.names.index(name) for name in ("checked_in", "ended")]
        parts = []
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            first, last = (group.column(column).statistics for column in columns)
            known = all(each and each.has_min_max for each in (first, last))
            parts.append((group.num_rows, first.min, last.max) if known else (group.num_rows, 0, np.inf))
        return np.array(parts, float).reshape(-1, 3)

    def parts_during(self, times: tuple[float, float]) -> list[int]:
        """The parts of the log that may have an attempt between two times."""
        _, first, last = self.attempt_parts.T
        return np.flatnonzero((first <= times[1]) & (last >= times[0])).tolist()

    def attempt_batches(self, *names: str, during: tuple[float, float] | None = None) -> Iterator[Columns]:
        """The named columns, a part at a time, so that memory stays flat.

        A number that is not known is NaN, and text is a `pandas.Categorical`. `during` leaves out the parts
        that have no attempt between those two times.
        """
        with self._log(read_dictionary=TEXTS) as file:
            columns = file.schema_arrow.names
            present = [name for name in names if name in columns]
            for index in self.parts_during(during) if during else range(file.num_row_groups):
                part = file.read_row_group(index, present, use_threads=False)
                yield {
                    name: _values(part[name]) if name in present else np.full(len(part), np.nan)
                    for name in names
                }

    @cached_property
    def sampled_attempts(self) -> "pd.DataFrame":
        """All the attempts of a small run, and a uniform sample of a large one's."""
        with self._log() as file:
            if file.metadata.num_rows <= SAMPLED_ATTEMPTS:
                return self.attempts
            random = np.random.default_rng(0)
            share = SAMPLED_ATTEMPTS / file.metadata.num_rows
            parts = (file.read_row_group(index, use_threads=False) for index in range(file.num_row_groups))
            kept = [part.filter(random.random(len(part)) < share) for part in parts]
        return pa.concat_tables(kept).to_pandas()

    @property
    def device_day(self) -> "pd.DataFrame":
        """By tier, the bytes and joules that a day costs one device. Written with the report."""
        import pandas as pd

        return pd.DataFrame(self.read_json("device_day") or [])

    @property
    def what_if(self) -> "pd.DataFrame":
        """The changes that have been replayed, best first."""
        import pandas as pd

        return pd.DataFrame((self.read_json("whatif") or {}).get("changes", []))
