"""Users' text: kept as text where it is shown, and checked for slips where it names things."""

import re
from collections.abc import Iterable
from unicodedata import normalize

_FORMULA = re.compile(r"[=+@\t\r]|-(?![\d.]+$)")


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that looks like a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def printable(text: str) -> str:
    """Users' text cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def loosely(text: str) -> str:
    return normalize("NFKC", text).casefold().rstrip(".")


def near_twins(names: Iterable[str], what: str) -> list[str]:
    """They are kept apart, since ids and letters can differ in case alone."""
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(loosely(name), name)) != name:
            return [
                f"{twin!r} and {name!r} are taken as different {what}, although they are nearly the same."
            ]
    return []


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"
