"""A run in three sentences: what holds it back, who is left out, and what would help.

The command line and the report give the same sentences, made from the run folder alone. A sentence states
a difference only where it is three standard errors or more.
"""

import pandas as pd

from fedsim.results.analysis.advice import would_help
from fedsim.results.analysis.bias import group_name, group_table
from fedsim.results.analysis.group_scores import LISTED_DEVICES
from fedsim.results.analysis.traffic import traffic
from fedsim.results.quantities import RATE_UNITS, TIME_UNITS, format_quantity, number, percent
from fedsim.results.run_files import RunFiles
from fedsim.text import counted
from fedsim.updates.pipeline import EMPTY_ROUND

CAUSES = {
    "availability": "waiting for devices to check in",
    "gone": "waiting for devices that had gone",
    "download": "downloads over the devices' own links",
    "compute": "training on the devices",
    "upload": "uploads over the devices' own links",
    "round_trip": "network round trips",
    "slow_start": "TCP's slow start",
    "cell": "transfers through full cells",
    "cdn": "downloads through the CDN's full link",
    "broker_quota": "transfers that the broker's quota held back",
    "server_egress": "downloads through the server's full link",
    "server_ingress": "uploads through the server's full link",
    "server_compute": "the server's own compute",
    "round_interval": "waiting for server.round_interval to pass",
    "unmeasured": "work on devices that did not report its phases",
}
_STANDARD_ERRORS = 3
_INTERVALS = _STANDARD_ERRORS / 1.96


def _cause(run: RunFiles) -> str:
    """The part behind the bottleneck, which tells the two kinds of waiting apart."""
    parts = run.summary["critical_path"]
    name = run.summary["bottleneck"] or "unmeasured"
    return "gone" if name == "availability" and parts["gone"] > parts["availability"] else name


def _cause_in_words(run: RunFiles, cause: str) -> str:
    if cause != "broker_quota":
        return CAUSES[cause]
    limits = run.scenario.network.broker_limits
    assert limits is not None
    binding = {link["limited_by"] for link in run.summary["shared_links"].values()}
    quotas = []
    if limits.throughput and ("throughput" in binding or "publishes" not in binding):
        quotas.append(format_quantity(limits.throughput, RATE_UNITS))
    if limits.publishes_per_second and ("publishes" in binding or not quotas):
        quotas.append(f"{number(limits.publishes_per_second)} publishes a second")
    return f"{CAUSES[cause]} ({' and '.join(quotas)} for each connection)"


def _where_time_went(run: RunFiles) -> str:
    parts = run.summary["critical_path"]
    cause = _cause(run)
    seconds = parts[cause]
    words = _cause_in_words(run, cause)
    if seconds < max(parts.values()) and cause in ("availability", "gone"):  # largest only together
        seconds = parts["availability"] + parts["gone"]
        words = "waiting for devices, to check in or after they had gone"
    total = run.summary["virtual_seconds"]
    return f"{percent(seconds / total if total else 1)} of it went on {words}"


def _reached(run: RunFiles) -> str:
    if (accuracy := run.summary["accuracy"]) is not None:
        return f" to {percent(accuracy, 1)} accuracy"
    error = run.summary["metrics"].get("rmse")
    return "" if error is None else f" to an RMSE of {number(error)}"


def _held_back(run: RunFiles) -> str:
    summary = run.summary
    rounds = counted(summary["rounds"], "round")
    time = f"{format_quantity(summary['virtual_seconds'], TIME_UNITS)} of {run.clock}"
    abandoned = len(run.closings) - int(run.closings.committed.sum())
    remarks = []
    if empty := summary.get("empty_rounds"):
        remarks.append(f"{empty:,} of them empty")
    if abandoned:
        remarks.append(f"{abandoned:,} {'more ' if summary['rounds'] else ''}abandoned for too few updates")
    if remarks:
        rounds += f" ({', and '.join(remarks)})"
    if summary["status"] == "finished":
        return f"{rounds}{_reached(run)} took {time}, and {_where_time_went(run)}."
    endings = {"interrupted": "was interrupted", "running": "had not ended"}
    ending = endings.get(summary["status"], summary["status"])
    return f"The run {ending} after {rounds} and {time}, and {_where_time_went(run)}."


def _why_short(run: RunFiles, group: pd.Series) -> str:
    """The stage at which the group lost the largest part of its share."""
    if not group.available > 0:
        return "its devices were never available, or could not take the model"
    if not group.admitted:
        return "none of its devices was admitted"
    used = group.aggregated * run.summary["updates"] / (group.admitted * run.summary["attempts"])
    kept = {
        "its devices were seldom available": group.available / group.population,
        "its devices were seldom admitted": group.admitted / group.available,
        f"{percent(1 - used)} of its attempts went unused": group.aggregated / group.admitted,
    }
    return min(kept, key=kept.__getitem__)


def _shortfall(run: RunFiles) -> str | None:
    """The tier or time zone that falls furthest short of its share, beyond what chance would explain."""
    groups = group_table(run).query("grouping in ('tier', 'time_zone') and population > 0")
    sampled = (groups.grouping == "time_zone") & (run.scenario.population.size > LISTED_DEVICES)
    per_draw = 1 / run.summary["updates"] + sampled / LISTED_DEVICES
    chance = (groups.population * (1 - groups.population) * per_draw) ** 0.5
    missing = groups.population - groups.aggregated
    short = groups[(missing > _STANDARD_ERRORS * chance) & (missing > 0.1 * groups.population)]
    if short.empty:
        return None
    worst = short.loc[(missing[short.index] / short.population**0.5).idxmax()]
    name = group_name(worst.grouping, worst.group)
    subject = f"The tier “{name}”" if worst.grouping == "tier" else f"The time zone at {name}"
    given = percent(worst.aggregated) if worst.aggregated else "none"
    return (
        f"{subject} is {percent(worst.population)} of the population but gave "
        f"{given} of the updates: {_why_short(run, worst)}"
    )


def _worst_served(run: RunFiles) -> str | None:
    worst = run.summary.get("groups", {}).get("device", {}).get("worst_tenth", {})
    interval = worst.get("gap_interval")
    if "accuracy" not in worst or interval is None or worst["gap"] < max(_INTERVALS * interval, 0.01):
        return None
    return (
        f"the worst-served tenth of devices get {percent(worst['accuracy'])} accuracy, "
        f"{100 * worst['gap']:.0f} ± {max(100 * interval, 1):.0f} points below the mean"
    )


def _attackers(run: RunFiles) -> str | None:
    groups = group_table(run).query("grouping == 'attacker'")
    if groups.empty:
        return None
    shares = groups[groups.group == "True"][["population", "aggregated"]].sum()
    return (
        f"attackers are {percent(shares.population)} of the population "
        f"and gave {percent(shares.aggregated)} of the updates"
    )


def _left_out(run: RunFiles) -> str:
    summary = run.summary
    size = run.scenario.population.size
    attempts = counted(summary["attempts"], "attempt")
    if summary["attempts"] == 0:
        return "No device was admitted."
    if summary["updates"] == 0:
        return f"None of the {attempts} gave an update that was used."
    unused = f"{percent(1 - summary['updates'] / summary['attempts'])} of the {attempts} went unused"
    if run.deployed:
        return f"A server cannot see who never checked in, but {unused}."
    finding = _attackers(run) or _worst_served(run)
    if shortfall := _shortfall(run):
        return f"{shortfall}; {finding}." if finding else f"{shortfall}."
    distinct = summary["distinct_devices"]
    reach = "Every device" if distinct == size else f"{distinct:,} of the {size:,} devices"
    late = traffic(run).by_outcome.attempts.reindex(["late", "stale"]).sum() / summary["attempts"]
    slow = f", {percent(late)} of attempts were too slow to count" if late >= 0.05 else ""
    waste = unused if summary["updates"] < summary["attempts"] else "every attempt was used"
    return f"{reach} took part{slow}, and {finding or waste}."


def answer(run: RunFiles) -> list[str]:
    return [_held_back(run), _left_out(run), would_help(run, _cause(run))]


def report_empty_rounds(run: RunFiles) -> None:
    """Put in the summary, and in its notes, how many rounds had no update with an example."""
    empty = int((run.metrics.metric == EMPTY_ROUND).sum())
    run.summary["empty_rounds"] = empty
    if empty:
        run.summary["notes"].append(
            f"{empty:,} of {counted(run.summary['rounds'], 'round')} {'was' if empty == 1 else 'were'} "
            "empty: no device that sent an update had an example, so there was nothing to learn from."
        )
