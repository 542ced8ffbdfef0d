"""Serves a deployed server's state to Prometheus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.protocol.coordinator import ClosedRound
from fedsim.runtime.deploy.frame_limiter import REASONS
from fedsim.runtime.deploy.reception import MISFITS
from fedsim.runtime.deploy.server_connection import ServerConnection
from fedsim.runtime.deploy.server_session import ServerSession
from fedsim.runtime.mqtt.access import bracketed

_OUTCOMES = ("aggregated", "late", "stale", "dropped", "unavailable", "rejected", "unfinished")


def _labelled(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"fedsim_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class ServerMetrics(Collector):
    def __init__(
        self, server_session: ServerSession, mqtt: ServerConnection, clock: Callable[[], int]
    ) -> None:
        self._server_session = server_session
        self._mqtt = mqtt
        self._clock = clock
        self.opened = 0
        """When the open round began, or this process did."""
        self._abandoned = 0
        self._closed = 0
        self._round_seconds = 0.0
        self.rounds = 0
        self.latest: dict[str, float] = {}
        """Like `rounds`, set only once a round is checkpointed."""

    def round_closed(self, closed: ClosedRound) -> None:
        self._abandoned += not closed.committed
        self._closed += 1
        self._round_seconds += (closed.ended - self.opened) / SECOND
        self.opened = closed.ended

    def _progress(self) -> Iterator[Metric]:
        coordinator = self._server_session.coordinator
        now = self._clock()
        yield CounterMetricFamily("fedsim_abandoned_rounds", "Rounds with too few updates.", self._abandoned)
        yield SummaryMetricFamily(
            "fedsim_round_seconds", "Of closed rounds.", self._closed, self._round_seconds
        )
        gauges = {
            "open_round_seconds": ("The age of the open round.", max(now - self.opened, 0) / SECOND),
            "open_round_updates": ("Updates that it has.", coordinator.updates_so_far),
            "open_round_goal": ("Updates that close it.", coordinator.settings.updates_per_round),
            "silence_seconds": (
                "Since the last check-in.",
                (now - self._server_session.last_check_in) / SECOND,
            ),
        }
        for name, (meaning, value) in gauges.items():
            yield GaugeMetricFamily(f"fedsim_{name}", meaning, value)
        phases = SummaryMetricFamily("fedsim_phase_seconds", "Of attempts.", labels=["tier", "phase"])
        for tier, totals in list(self._server_session.attempt_tracker.phases.items()):
            for phase, (count, seconds) in totals.items():
                phases.add_metric([tier, phase], count, seconds)
        yield phases

    def collect(self) -> Iterator[Metric]:
        server_session = self._server_session
        attempt_tracker = self._server_session.attempt_tracker
        mqtt = self._mqtt
        yield CounterMetricFamily("fedsim_rounds", "Versions made.", self.rounds)
        yield from self._progress()
        yield GaugeMetricFamily("fedsim_open_attempts", "Attempts in flight.", len(server_session.attempts))
        yield GaugeMetricFamily("fedsim_connected", "1 while the broker is reached.", mqtt.connected)
        yield CounterMetricFamily("fedsim_connections", "Made to the broker.", mqtt.connections)
        check_ins = {"admitted": attempt_tracker.attempts, "refused": attempt_tracker.turned_away}
        yield _labelled("check_ins", "Check-ins answered.", "answer", check_ins)
        outcomes = {outcome: attempt_tracker.outcomes[outcome] for outcome in _OUTCOMES}
        yield _labelled("attempts", "Attempts whose outcome is final.", "outcome", outcomes)
        traffic = {"up": attempt_tracker.bytes_up, "down": attempt_tracker.bytes_down}
        yield _labelled("bytes", "MQTT bytes of the attempts that have ended.", "direction", traffic)
        refused = {reason: server_session.limiter.refused[reason] for reason in (*REASONS, *MISFITS)} | {
            "overload": mqtt.dropped
        }
        yield _labelled("refused_messages", "Messages that were not acted on.", "reason", refused)
        latest = GaugeMetricFamily("fedsim_latest", "Accuracy, epsilon and the like.", labels=["metric"])
        for name, value in self.latest.items():
            latest.add_metric([name], value)
        yield latest


@contextmanager
def serving(metrics: ServerMetrics, address: str, port: int) -> Iterator[str]:
    """Gives the URL. Port 0 takes a free one."""
    registry = CollectorRegistry()
    registry.register(metrics)
    try:
        server, _ = start_http_server(port, address, registry)
    except OSError as error:
        raise InputError(f"cannot serve metrics on {address}, port {port}: {error.strerror}") from None
    try:
        yield f"http://{bracketed(address)}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
