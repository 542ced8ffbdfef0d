"""Carries a simulation of format 1 over to the fleet on arrays.

The first release had an object for each attempt, and its next move was an event. Each attempt becomes a row
at the same point of the same step, with the same bytes and time charged, so it ends as it would have.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np

from fedsim.state.bindings import Fields

Entry = dict[str, Any]

# The numbers of version 1 of the records, which the engine is free to leave behind.
_NEVER = 2**62
_OFFERED, _WAITING, _TRANSFERRING, _HANDED_OVER, _LOST = range(1, 6)
_DOWNLOAD, _TRAINING, _UPLOAD = range(3)
_NO_MARK = 0
_DOWNLOADED = 1
_SENT = 3
_DELIVER = 1
_HAND_OVER = 2
_BINS = 512
_SECOND = 10**9
_MOMENTS = "checked_in admitted downloaded trained"
_COUNTS = (
    "attempt device round bytes_up bytes_down payload_up payload_down messages examples "
    "round_trips_down round_trips_up egress_wait ingress_wait"
)
# The columns of integers, and those of floats.
_COLUMNS = {
    "attempt_rows": (
        "row phase step due timer_order available_until stops_at drops participation epoch",
        "delay",
    ),
    "attempt_records": (f"row {_MOMENTS} {_COUNTS}", ""),
    "transfer_steps": ("row direction size payload mark then", ""),
    "flows": ("row link held since held_time finish order", "size cap served level_mark target"),
    "pieced_transfers": ("row since was_held breaks_at connections failures", "size left kept spent limit"),
    "shared_links": ("now flows held armed timer_order gate_opens", "level level_served free_load"),
    "known_devices": ("device free_at count window", ""),
    "time_bins": ("closed refused", "busy"),
    "fleet_progress": (
        "now serial order shift position admitted refused first_participation bin_width",
        "served_weight",
    ),
}


def _table(tag: str, entries: list[Entry]) -> Fields:
    """What an entry lacks is 0."""
    columns: dict[str, Any] = {}
    for names, kind in zip(_COLUMNS[tag], (np.int64, np.float64), strict=True):
        columns |= {name: np.array([each.get(name, 0) for each in entries], kind) for name in names.split()}
    return Fields(tag, columns)


def _is_blank(body: Any) -> bool:
    return isinstance(body, Fields)


class _Events:
    """The pending events, each as its time, its place in the order of ties and its argument."""

    def __init__(self, entries: list[tuple[int, str, Any]]) -> None:
        self._by_name: dict[str, list[tuple[int, int, Any]]] = defaultdict(list)
        for place, (time, name, argument) in enumerate(entries):
            self._by_name[name].append((time, place, argument))

    def named(self, name: str) -> list[tuple[int, int, Any]]:
        return sorted(self._by_name[name], key=lambda event: event[:2])

    def by_token(self, *names: str) -> dict[str, tuple[int, int, Any]]:
        """The first for each attempt."""
        events = [event for name in names for event in reversed(self.named(name))]
        return {event[2][0] if isinstance(event[2], tuple) else event[2]: event for event in events}


class _Rows:
    """The attempts in flight, and those whose loss the server has yet to notice."""

    def __init__(self, fleet: Entry, coordinator: Fields, events: _Events, first_order: int) -> None:
        self.rows: list[Entry] = []
        self.records: list[Entry] = []
        self.steps: list[Entry] = []
        self.flows: list[Entry] = []
        self.transfers: list[Entry] = []
        self.offered: dict[str, int] = {}
        self.orders: dict[str, Fields] = {}
        self.conversations: dict[str, Fields] = {}
        self._is_synchronous = coordinator.tag != "coordinator"
        self._failures = events.by_token("_fail")
        self._delays = events.by_token("_start_transfer", "_trained")
        self._first_order = first_order
        self._stamps = {
            flow: stamp
            for transfers in (*fleet["downloads"], *fleet["uploads"])
            for lane in transfers.values["link"].values["lanes"].values()
            for _, stamp, flow in lane.values["flows"]
        }
        self.last_order = first_order + max(self._stamps.values(), default=0)
        for token, attempt in fleet["attempts"].items():
            self._add_attempt(token, attempt.values)
        for time, place, token in events.named("_report_gone"):
            self._add_loss(token, time, place, coordinator.values["tickets"].get(token))

    def _epoch(self, admit: Fields) -> int:
        _, window, version, _ = admit.values["header"]
        return window if self._is_synchronous else version

    def _add_row(self, record: Entry, **values: Any) -> Entry:
        row = {"row": len(self.rows), "due": _NEVER, "stops_at": _NEVER} | values
        self.rows.append(row)
        self.records.append(record | {"row": row["row"]})
        return row

    def _add_loss(self, token: str, time: int, place: int, ticket: Fields | None) -> None:
        """Its record is in the log already. Only one that holds a place still counts as admitted."""
        record = {"attempt": int(token), "admitted": ticket.values["admitted"] if ticket else -1}
        epoch = self._epoch(ticket.values["admit"]) if ticket else 0
        self._add_row(record, phase=_LOST, due=time, timer_order=place, epoch=epoch)

    def _add_attempt(self, token: str, attempt: Entry) -> None:
        kept = {name: attempt[name] for name in ("drops", "participation", "delay")}
        row = self._add_row(attempt, available_until=attempt["stops_at"], **kept)
        if token in self._failures:
            row["stops_at"], row["timer_order"], _ = self._failures[token]
        if attempt["admitted"] < 0:
            row["phase"] = _OFFERED
            self.offered[token] = row["row"]
            return
        row["epoch"] = self._epoch(attempt["machine"].values["admit"])
        row["step"] = (attempt["downloaded"] >= 0) + (attempt["trained"] >= 0)
        upward = attempt["upward"]
        size = 0
        if attempt["transfer"] is not None:
            row["phase"] = _TRANSFERRING
            self._add_transfer(row, attempt["transfer"], 2 * attempt["region"] + upward)
        elif token in self._delays:
            row["phase"] = _WAITING
            row["due"], row["timer_order"], argument = self._delays[token]
            if row["step"] == _TRAINING:
                return
            _, upward, size = argument
        else:
            row["phase"] = _HANDED_OVER
        self._add_step(token, attempt, row, upward, size)

    def _add_step(self, token: str, attempt: Entry, row: Entry, upward: bool, size: int) -> None:
        """`size` is needed only for a transfer that has yet to start."""
        machine = attempt["machine"]
        envelope = attempt["letter"]
        body: Any = envelope.values["body"] if envelope else b""
        step = {"row": row["row"], "direction": upward, "size": size, "mark": _NO_MARK, "then": _HAND_OVER}
        step["payload"] = body.values["length"] if _is_blank(body) else len(body)
        if row["step"] == _DOWNLOAD:  # its training is begun when it is handed over
            step["mark"] = _DOWNLOADED
            self.orders[token] = Fields("training_order", {"admit": machine.values["admit"], "model": body})
        elif machine.tag == "device" and _is_blank(body):  # the update is made when it arrives
            step["then"] = _DELIVER
        else:
            conversation = {"row": row["row"], "machine": machine, "envelope": envelope, "upward": upward}
            self.conversations[token] = Fields("conversation", conversation)
        if envelope:
            if envelope.values["message"].values["header"][0] == "upload":
                step["mark"] = _SENT
            self.steps.append(step)

    def _add_transfer(self, row: Entry, transfer: Fields, link: int) -> None:
        flow = transfer
        if transfer.tag == "link_transfer":
            flow = transfer.values["flow"]
            row["due"] = transfer.values["wakes_at"]
            limit = transfer.values["route"].values["limit"]
            self.transfers.append(transfer.values | {"row": row["row"], "limit": limit})
        if flow is None:
            return
        row["timer_order"] = self._first_order + self._stamps[flow]
        # The release counted for a whole lane, which is all flows with one cap.
        lane = flow.values["lane"].values
        served = lane["served"] - flow.values["served_mark"]
        left = flow.values["size"] - served
        entry = {name: lane[name] for name in ("cap", "held", "since", "level_mark")}
        entry |= {"row": row["row"], "link": link, "order": row["timer_order"], "size": flow.values["size"]}
        entry |= {"served": served, "held_time": lane["held_time"] - flow.values["held_mark"]}
        entry["target"] = lane["level_mark"] + left
        entry["finish"] = _NEVER if lane["held"] else min(lane["since"] + round(left / lane["cap"]), _NEVER)
        self.flows.append(entry)


def _links(fleet: Entry, gates: list[int], now: int) -> list[Entry]:
    links = []
    for down, up, gate in zip(fleet["downloads"], fleet["uploads"], gates or [-1], strict=True):
        for transfers, gate_opens in ((down, gate), (up, -1)):
            link = transfers.values["link"].values
            flows = sum(lane.values["count"] for lane in link["lanes"].values())
            armed = now if link["held_count"] else _NEVER  # a timer that rings too early is set again
            links.append(
                link | {"flows": flows, "held": link["held_count"], "armed": armed, "gate_opens": gate_opens}
            )
    return links


def _devices(door: Entry, events: _Events) -> list[Entry]:
    free_at = dict.fromkeys(door["busy"], _NEVER)
    free_at |= {device: min(time, _NEVER) for time, _, device in events.named("door.free")}
    return [
        {
            "device": device,
            "free_at": free_at.get(device, 0),
            "count": door["participations"].get(device, 0),
            "window": door["window"] if device in door["served"] else -1,
        }
        for device in sorted(door["participations"].keys() | door["busy"])
    ]


def _bin_width(now: int) -> int:
    return _SECOND << (now // _BINS // _SECOND).bit_length()


def _bins(now: int, refused: int, is_paced: bool) -> list[Entry]:
    """The release did not note when the server had no room. The log of attempts corrects this upper bound."""
    edges = [*range(0, now, _bin_width(now)), now]
    return [
        {"closed": 0 if is_paced else end - start, "refused": refused * end // now - refused * start // now}
        for start, end in pairwise(edges)
    ]


def _progress(fleet: Entry, door: Entry, now: int, last_order: int) -> Fields:
    progress = {"now": now, "serial": fleet["serial"], "order": last_order, "position": door["earliest"]}
    progress |= {"admitted": sum(door["participations"].values()), "refused": door["refused"]}
    table = _table("fleet_progress", [progress | {"bin_width": _bin_width(now)}])
    table.values["busy_weight"] = None
    return table


def _check_ins(door: Entry, events: _Events) -> Fields:
    appointments = [(time, device) for time, _, device in events.named("door.return")]
    fields = {name: door[name] for name in ("arrivals", "refused_before")}
    fields["appointments"] = np.array(appointments, np.int64).reshape(-1, 2)
    fields["admitted_before"] = sum(door["participations"].values())
    fields["kept_devices"] = 0
    return Fields("check_ins", fields)


def _convert_training(training: Fields, attempts: dict[str, Fields]) -> None:
    if training.tag == "chunked_training":
        del training.values["expected"]
        training.values["unconfirmed"] = {}
    elif training.tag == "sequential_training":
        for token, order in training.values["orders"].items():
            attempt = attempts[token].values
            fields = {
                name: attempt[name] for name in ("attempt", "device", "region", "examples", "participation")
            }
            fields |= {"time_per_example": attempt["traits"].values["time_per_example"], "expected": 0.0}
            training.values["orders"][token] = (Fields("admission", fields), order)


def convert_fleet(simulation: Entry) -> None:
    """Replaces the events, the fleet and the regions among a simulation's fields."""
    fleet = simulation["fleet"].values
    door = fleet["door"].values
    regions = simulation["regions"].values
    coordinator = simulation["coordinator"]
    now, entries = simulation["events"].values["entries"]
    events = _Events(entries)
    rows = _Rows(fleet, coordinator, events, len(entries))
    version = coordinator.values["pipeline"].values["version"]
    gates = [
        ready if model and model.values["header"][1] == version else -1
        for model, ready in regions.pop("versions")
    ]
    tables = {
        "rows": _table("attempt_rows", rows.rows),
        "records": _table("attempt_records", rows.records),
        "steps": _table("transfer_steps", rows.steps),
        "flows": _table("flows", rows.flows),
        "transfers": _table("pieced_transfers", rows.transfers),
        "links": _table("shared_links", _links(fleet, gates, now)),
        "devices": _table("known_devices", _devices(door, events)),
        "bins": _table("time_bins", _bins(now, door["refused"], coordinator.values["last_appointment"] > 0)),
        "progress": _progress(fleet, door, now, rows.last_order),
    }
    _convert_training(fleet["training"], fleet["attempts"])
    simulation["fleet"].values = {
        "check_ins": _check_ins(door, events),
        "training": fleet["training"],
        "arrays": Fields("fleet_arrays", tables),
        "conversations": Fields("conversations", {"by_token": rows.conversations}),
        "attempt_tracker": fleet["attempt_tracker"],
        "offered": rows.offered,
        "orders": rows.orders,
        "version": (version, 0),
        "backhaul_bytes": regions.pop("bytes_down"),
    }
    tickets = coordinator.values["tickets"]
    regions["homes"] = {token: home for token, home in regions["homes"].items() if token in tickets}
    kept = [entry for entry in entries if entry[1] in ("timer", "regions.post")]
    simulation["events"].values["entries"] = (now, kept)
