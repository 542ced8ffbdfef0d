"""What a column's name or cells say of its quantity and unit. A unit is stated, and never guessed."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fedsim.io.names import plain_name
from fedsim.io.tables import UserTable
from fedsim.scenario.units import FLOP_RATE, RATE, SIZE, TIME, TIME_PER_EXAMPLE, Dimension

_WORDS = {"msec": "ms", "millis": "ms", "milliseconds": "ms", "secs": "s", "microseconds": "us"}
_FILLERS = ("in", "unix", "epoch", "utc", "local", "at", "time", "speed", "rate")
DIRECTIONS = {
    "uplink": {"uplink", "upload", "up", "ul", "upstream"},
    "downlink": {"downlink", "download", "down", "dl", "downstream"},
}
_RATES = {"throughput", "goodput", "tput", "bandwidth", "bw", "rate", "bitrate", "datarate", "communication"}
_ABOUT_RATES = {"speed", "data", "link", "network", "mean", "avg", "average", "measured", "in", "bit"}


_PER_TIME = re.compile(r"(?:^|_)per_[^_]+$|(?:s|sample|example|image|img|it|iter|step|batch|token)/[^/_]+$")
"""The end of a throughput's name, such as `samples/s`. In `compute/ms` the slash only sets off the unit."""


def _respelled(text: str) -> str:
    """iperf and speed tests write `Mbits/sec` and `MBytes/s`."""
    text = re.sub(r"(?i)(?<=[kmg]bit)s\b", "", text)
    text = re.sub(r"(?i)(?<=[kmg])bytes?\b", "B", text)
    return re.sub(r"(?i)/sec(ond)?$", "/s", text)


def _is_throughput(name: str) -> bool:
    return bool(_PER_TIME.search("/".join(map(plain_name, name.split("/")))))


def unit_in_name(name: str, *dimensions: Dimension) -> tuple[Dimension, float] | None:
    """As in `uplink_mbps`, `Uplink (MB/s)` or `compute_ms_per_example`. A column `d` is not in days."""
    return unit_named(name, *dimensions) if len(name) > 1 else None


def unit_named(name: str, *dimensions: Dimension) -> tuple[Dimension, float] | None:
    """The dimension and the factor of the unit that ends the text."""
    words = [
        word for word in "".join(c if c.isalnum() else " " for c in name).split() if word.lower() != "per"
    ]
    if plain_name(name) != "_".join(name.lower().split()) and len(words) == 1:  # startMs
        words = plain_name(name).split("_")
    for ending in ("/".join(words[-2:]), *words[-1:]):
        for dimension in dimensions:
            spelled = _respelled(_WORDS.get(ending.lower(), ending))
            if rate := re.fullmatch(r"([kKMG]?)Bps|(?i:([kmg]?)bps)", spelled):  # MBps is bytes, MBPS is bits
                prefix = (rate[1] or rate[2] or "").upper().replace("K", "k")
                spelled = f"{prefix}{'bit' if rate[1] is None else 'B'}/s"
            if dimension is SIZE:  # memory is never counted in bits
                spelled = spelled.upper()
            if dimension is TIME_PER_EXAMPLE and "/" not in spelled and not _is_throughput(name):
                spelled += "/example"
            if factor := dimension.factor(spelled):
                return dimension, factor
    return None


def unit_text(dimension: Dimension, factor: float) -> str:
    named = (unit for unit, each in {**dimension.units, **dimension.synonyms}.items() if each == factor)
    return next(named, dimension.format(factor))


def quantities_in(
    table: UserTable, name: str, *dimensions: Dimension
) -> tuple[Dimension, NDArray[np.float64]] | None:
    """Where most cells carry their own units, as "8 Mbit/s" does."""
    if not table.mostly(name, r"\d\s*[A-Za-z]\D*$"):
        return None
    cells = table.text(name).combine_chunks().dictionary_encode()
    texts = list(map(_respelled, cells.dictionary.to_pylist()))
    dimension = max(dimensions, key=lambda each: sum(map(each.accepts, texts[:100])))

    def parse(text: str) -> float:
        try:
            return dimension.parse(text)
        except ValueError:
            return np.nan

    values = np.array([parse(text) for text in texts])[cells.indices.to_numpy()]
    return (dimension, values) if 2 * np.isnan(values).sum() < len(values) else None


def direction_of(column: str) -> str:
    """A key of DIRECTIONS, or "" for a name that has no direction."""
    words = set(plain_name(column).split("_"))
    return next((direction for direction, names in DIRECTIONS.items() if words & names), "")


def is_link_rate(column: str) -> bool:
    """As `DL_bitrate` or `Upload (MB/s)` is, but not a vehicle's `Speed`, `upload_bytes` or `loss_rate`."""
    has_unit = unit_in_name(column, RATE) is not None
    if not has_unit and unit_in_name(column, TIME, SIZE):
        return False
    words = {word for word in plain_name(column.rpartition(".")[2]).split("_") if not _is_unit(word)}
    says_so = has_unit or bool(direction_of(column) or words & _RATES)
    return says_so and words <= _RATES.union(_ABOUT_RATES, *DIRECTIONS.values())


def other_rates(columns: Iterable[str], direction: str) -> list[str]:
    """Those in a unit of rate that may be the link's in that direction, such as `wifi_mbps`."""
    fitting = (name for name in columns if direction_of(name) in ("", direction) or not direction)
    return [name for name in fitting if unit_in_name(name, RATE)]


def _is_unit(word: str) -> bool:
    is_known = unit_named(word, TIME, RATE, SIZE, FLOP_RATE) is not None
    return is_known or bool(re.fullmatch(r"per|example|sample|[kmg]?bits?|[mg]flop", word))


def is_named(column: str, known: str) -> bool:
    """Whether the column, or a nested field's last part, has that name with or without a unit after it."""
    known = plain_name(known)
    for plain in {plain_name(column), plain_name(column.rpartition(".")[2])}:
        rest = plain.removeprefix(f"{known}_").split("_")
        if plain == known or (
            plain.startswith(f"{known}_") and all(word in _FILLERS or _is_unit(word) for word in rest)
        ):
            return True
    return False
