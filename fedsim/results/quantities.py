"""Formats numbers with their units, for the command line and the report.

A value that is not known is shown as a dash, never as 0.
"""

import math

Units = dict[str, float]
TIME_UNITS: Units = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86_400}
BYTE_UNITS: Units = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}
RATE_UNITS: Units = {"bit/s": 1 / 8, "kbit/s": 125, "Mbit/s": 125e3, "Gbit/s": 125e6, "Tbit/s": 125e9}
ENERGY_UNITS: Units = {"mJ": 1e-3, "J": 1, "kJ": 1e3, "MJ": 1e6, "GJ": 1e9}
UNKNOWN = "–"


def unit_for(value: float, units: Units) -> tuple[str, float]:
    """The largest unit that leaves a number of at least one, or of two for a time."""
    least = 2 if units is TIME_UNITS else 1
    fitting = [(name, size) for name, size in units.items() if value >= size * (least if size > 1 else 1)]
    return fitting[-1] if fitting else next(iter(units.items()))


def _is_unknown(value: float | None) -> bool:
    return value is None or math.isnan(value)


def number(value: float | None) -> str:
    """Three significant digits, or all the whole ones."""
    if value is None or _is_unknown(value):
        return UNKNOWN
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:.3g}"


def format_quantity(value: float | None, units: Units) -> str:
    if value is None or _is_unknown(value):
        return UNKNOWN
    name, size = unit_for(value, units)
    return f"{number(value / size)} {name}" if value else "0"


def percent(share: float | None, digits: int = 0) -> str:
    """A share that is near to none or all keeps a digit."""
    if share is None or _is_unknown(share):
        return UNKNOWN
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:z.{1 if 0 < abs(share) < 0.0095 or 0.995 <= share < 0.9995 else digits}%}"


def money(amount: float) -> str:
    """In no particular currency."""
    return f"{amount:,.2f}" if 0.1 <= amount < 100 else number(amount)
