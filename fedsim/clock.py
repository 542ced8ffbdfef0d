"""Time is a whole number of nanoseconds, so that ties and sums are exact."""

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NEVER = 2**62


def format_seconds(seconds: float) -> str:
    for unit, length, below in (("ms", 1e-3, 0.9995), ("s", 1, 120), ("min", 60, 7200), ("h", 3600, 172_800)):
        if seconds < below:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 86_400:,.1f} days"
