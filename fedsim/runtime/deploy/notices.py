"""What a deployed server tells its operator of trouble: in its log as it goes, and in its summary."""

from fedsim.clock import MINUTE
from fedsim.runtime.deploy.reception import MISFITS
from fedsim.runtime.deploy.server_session import ServerSession
from fedsim.runtime.mqtt.access import log
from fedsim.text import counted

_AROUND_AN_UPDATE = 2000
"""Bytes that an attempt may send beside its update."""
_WASTEFUL = 1.5


def _misfits(count: int, name: str) -> str:
    return f"Turned away {counted(count, 'check-in')} from devices that {MISFITS[name]}."


class Notices:
    """Each is repeated only when its figure has doubled, so that a run of days has a short log."""

    def __init__(self, server_session: ServerSession) -> None:
        self._server_session = server_session
        self._silence = MINUTE
        self._told = dict.fromkeys(MISFITS, 0)

    def log_news(self, now: int) -> None:
        server_session = self._server_session
        for name, told in self._told.items():
            if (count := server_session.limiter.refused[name]) > 2 * told:
                self._told[name] = count
                log.warning("%s", _misfits(count, name))
        silence = now - server_session.last_check_in
        if silence < MINUTE:
            self._silence = MINUTE
        elif silence >= self._silence and server_session.coordinator.room(now) > 0:
            self._silence = 2 * silence
            log.warning(
                "No device has checked in for %s. Check that they run, with this broker and deployment.name.",
                counted(silence // MINUTE, "minute"),
            )


def deployment_notes(server_session: ServerSession) -> list[str]:
    tracker = server_session.attempt_tracker
    refused = server_session.limiter.refused
    notes = ["This run was deployed: times are wall time, and bytes are those that the server saw."]
    notes += [_misfits(refused[name], name) for name in MISFITS if refused[name]]
    if tracker.unchecked:
        notes.append(
            f"In {counted(tracker.unchecked, 'attempt')}, the device did not take the server's settings, as "
            "one of the first release does not. Nothing shows that it trained as the scenario says."
        )
    needed = tracker.attempts * (server_session.longest_update + _AROUND_AN_UPDATE)
    if tracker.bytes_up > _WASTEFUL * needed:
        notes.append(
            f"Devices sent {tracker.bytes_up / needed:.1f} times the bytes that their updates take, so "
            "frames were lost and sent again. Lengthen the broker's queue (max_queued_messages)."
        )
    return notes
