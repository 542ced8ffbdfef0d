"""What would help a run, from its what-if ranking.

Advice names only what the user controls. What the fleet is like is sensitivity, and a saving that lies
within its interval is never recommended.
"""

import math
import shlex
from typing import Any

from fedsim.results.intervals import percent_within
from fedsim.results.quantities import TIME_UNITS, format_quantity, number, percent
from fedsim.results.run_files import RunFiles

Row = dict[str, Any]
FLEET_CHANGES = ("uplink", "downlink", "compute", "round_trip", "cell", "availability")
"""The names of the changes to the fleet itself, which a key can simulate but nobody can order."""
WORTHWHILE = 0.02
TIME_ONLY = (
    "This is the time for the same number of rounds, not the time to an accuracy: "
    "a change marked ‡ may alter how many rounds are needed."
)
_RULES_OF_THUMB = {
    "availability": "more frequent check-ins or a smaller cohort",
    "gone": "more over-selection, a deadline or a shorter keep-alive",
    "download": "a smaller model or a compressed downlink",
    "compute": "less local work or more over-selection",
    "upload": "smaller updates or more over-selection",
    "round_trip": "more over-selection, or a broker nearer to the devices",
    "slow_start": "smaller messages, or a broker or a CDN nearer to the devices",
    "cell": "smaller messages, or fewer devices at a time in each cell",
    "cdn": "more egress from the CDN or a compressed downlink",
    "broker_quota": "more connections to the broker, smaller updates, or a CDN for the downloads",
    "server_egress": "more egress or a compressed downlink",
    "server_ingress": "more ingress or smaller updates",
    "server_compute": "a faster server or fewer, larger rounds",
    "round_interval": "a shorter round_interval",
    "unmeasured": "a simulation of the same scenario to see the phases",
}


def is_sensitivity(row: Row) -> bool:
    return row["name"] in FLEET_CHANGES or not row["set"]


def is_clear(row: Row) -> bool:
    """Whether the saving, or the loss, is more than chance would explain."""
    return row["saved"] is not None and abs(row["saved"]) > (row.get("saved_interval") or 0)


def flags(row: Row) -> str:
    return " ".join(f"--set {shlex.quote(assignment)}" for assignment in row["set"])


def _helpful(ranking: Row, sensitivity: bool) -> list[Row]:
    """Best first. Where the run itself got stuck, any change that gets further helps."""
    rows = [row for row in ranking["changes"] if row["seconds"] and is_sensitivity(row) == sensitivity]
    if ranking["seconds"] is None:
        return rows
    return [row for row in rows if row["saved"] >= WORTHWHILE and is_clear(row)]


def recommended(run: RunFiles) -> list[Row]:
    """The best change that the user controls and, if that may alter the learning, the best that cannot."""
    ranking = run.read_json("whatif")
    if ranking is None or run.summary["status"] == "diverged":
        return []
    rows = _helpful(ranking, sensitivity=False)
    safe = [row for row in rows if not row["alters_learning"]] if ranking["seconds"] else []
    return rows[:1] + [row for row in safe[:1] if row is not rows[0]]


def _action(row: Row) -> str:
    return row["change"][0].lower() + row["change"][1:]


def _saving(ranking: Row, row: Row) -> str:
    about = "about " if ranking["replayed_rounds"] < ranking["rounds"] else ""
    return about + percent_within(row["saved"], row.get("saved_interval"))


def _without_ranking(run: RunFiles, cause: str) -> str:
    summary = run.summary
    cut_short = list(run.closings.reason.tail(1)) == ["deadline"] and summary["status"] == "starved"
    too_slow = cut_short and cause not in ("availability", "gone")
    if (reason := summary.get("starved_because")) and not too_slow:  # the bottleneck would mislead
        return f"It starved because {reason}."
    advice = "a longer deadline" if too_slow else _RULES_OF_THUMB[cause]
    lower = ", or a lower min_updates" if cut_short and run.scenario.server.min_updates > 1 else ""
    return f"Try {advice}{lower}{'; fedsim whatif ranks the changes' * (not run.deployed)}."


def _out_of_reach(ranking: Row, cause: str) -> str:
    """For a ranking in which nothing that the user controls helps."""
    fleet = _helpful(ranking, sensitivity=True)
    if ranking["seconds"] is None:
        none = f"No replayed change that you control gets to round {ranking['rounds']:,}"
        if fleet:
            return f"{none}; it would get there if you could {_action(fleet[0])}."
        return f"{none}: try {_RULES_OF_THUMB[cause]}."
    none = f"No replayed change that you control clearly saves {percent(WORTHWHILE)} of the time per round"
    if fleet:
        return f"{none}; if you could {_action(fleet[0])}, that would save {_saving(ranking, fleet[0])}."
    return f"{none}."


def would_help(run: RunFiles, cause: str) -> str:
    """One sentence. `cause` is the part of the critical path that holds the run back."""
    if run.summary["status"] == "diverged":
        return "Try a lower learning rate, or a clip on the updates."
    ranking = run.read_json("whatif")
    if ranking is None:
        return _without_ranking(run, cause)
    if not (rows := recommended(run)):
        return _out_of_reach(ranking, cause)
    best, *safe = rows
    if ranking["seconds"] is None:
        return f"To get to round {ranking['rounds']:,}, {_action(best)}."
    sentence = f"{best['change']} to save {_saving(ranking, best)} of the time per round"
    if best["updates_per_round"] < 0.95 * ranking["updates_per_round"]:
        kept, before = (number(each["updates_per_round"]) for each in (best, ranking))
        sentence += f" (with {kept} updates a round instead of {before}, it may need more rounds)"
    elif best["alters_learning"]:
        sentence += " (it may alter the rounds needed)"
    return sentence + "".join(f", or {_action(row)} to save {_saving(ranking, row)}" for row in safe) + "."


def ranking_caveats(ranking: Row) -> list[str]:
    """What a reader must know about a what-if ranking."""
    caveats = [TIME_ONLY]
    if any(row.get("saved_interval") for row in ranking["changes"]):
        caveats.append("± is a 95% interval, from how the saving varies between rounds.")
    elif ranking["seconds"] and not any(row.get("saved_interval") == 0 for row in ranking["changes"]):
        caveats.append("These savings have no intervals, so another seed may rank them differently.")
    if ranking["replayed_rounds"] < ranking["rounds"]:
        caveats.append(
            f"To stay cheap, only the first {ranking['replayed_rounds']:,} of the {ranking['rounds']:,} "
            "rounds were replayed, and the others are taken to gain as these did."
        )
    replayed = ranking["seconds"]
    actual = ranking["run_seconds"]
    if replayed and actual and not math.isclose(replayed, actual, rel_tol=0.02):
        caveats.append(
            f"Unchanged, the replay takes {format_quantity(replayed, TIME_UNITS)} where the run took "
            f"{format_quantity(actual, TIME_UNITS)}: the run's timing depended on what was learnt, "
            "or its input files have changed. Savings are against the replay."
        )
    caveats += [f"Not replayed: {_action(row)} ({row['reason']})." for row in ranking.get("refused", [])]
    return caveats
