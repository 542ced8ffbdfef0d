"""The state machines of secure aggregation, with envelopes carried by hand."""

import math
from collections import deque

import numpy as np
import pytest
from msgspec.structs import replace
from support import DIGITS

from fedsim.clock import NEVER, SECOND
from fedsim.protocol.device import Train
from fedsim.protocol.messages import Envelope, Gone, Upload, Verdict
from fedsim.protocol.roles import build_coordinator, build_device_role
from fedsim.protocol.secagg.messages import Keys, Relay, Reveal, Roster, Shares, Unmask, Withdraw
from fedsim.scenario.load import load_scenario
from fedsim.updates.assembly import build_pipeline_spec
from fedsim.updates.privacy.ring import Ring
from fedsim.updates.update import Layout

LAYOUT = Layout({"weight": (101,)})
STEPS = [Keys, Shares, Upload, Reveal]


class Round:
    def __init__(self, cohort, overrides=None, deployed=False, layout=LAYOUT):
        settings = {"secure_aggregation.enabled": True, "server.cohort": cohort}
        scenario = load_scenario(DIGITS, settings | (overrides or {}))
        spec = build_pipeline_spec(scenario, layout, deployed)
        self.server = build_coordinator(scenario, spec, np.zeros(layout.size, np.float32), deployed)
        role = build_device_role(scenario, spec, deployed)
        self.devices = [role.new_device(str(number)) for number in range(scenario.server.places)]
        self.deltas = np.random.default_rng(0).normal(0, 0.1, (len(self.devices), layout.size)).astype("f4")
        self.examples = [10] * len(self.devices)
        self.up = []
        self.down = []

    def play(self, tamper=lambda envelope: [envelope]):
        """`tamper` turns a device's envelope into those that arrive."""
        self.tamper = tamper
        self.carry([device.check_in({}, -1) for device in self.devices])
        return self

    def carry(self, envelopes, now=0):
        envelopes = deque(envelopes)
        while envelopes:
            for envelope in self.tamper(envelopes.popleft()):
                self.up.append(envelope)
                envelopes += self.answers(self.server.receive(envelope, now))

    def answers(self, replies):
        for reply in replies:
            self.down.append(reply)
            number = int(reply.token)
            answer = self.devices[number].receive(reply)
            if isinstance(answer, Train):
                upload = Upload(self.examples[number], float(number))
                answer = self.devices[number].trained(upload, self.deltas[number].tobytes())
            if answer is not None:
                yield answer

    @property
    def closed(self):
        (closed,) = self.server.closed
        return closed

    @property
    def weights(self):
        return self.server.pipeline.weights

    def sent(self, kind):
        return [envelope for envelope in self.up + self.down if isinstance(envelope.message, kind)]


def vanishing(steps, silently=False):
    """`steps` maps the kind of an envelope to the devices that vanish in place of sending it."""

    def tamper(envelope):
        if int(envelope.token) not in steps.get(type(envelope.message), ()):
            return [envelope]
        return [] if silently else [Envelope(envelope.token, Gone())]

    return tamper


@pytest.fixture
def integers(monkeypatch):
    """Each device's quantised update before its masks, and the sum that the server opened."""
    seen = {"each": []}
    quantize = Ring.quantize
    open_sum = Ring.open

    def spy_quantize(ring, *arguments):
        summand = quantize(ring, *arguments)
        seen["each"].append(summand.narrow.view(np.int32).astype(np.int64))
        return summand

    def spy_open(ring, total, *arguments):
        seen["sum"] = ring.signed(total)
        return open_sum(ring, total, *arguments)

    monkeypatch.setattr(Ring, "quantize", spy_quantize)
    monkeypatch.setattr(Ring, "open", spy_open)
    return seen


def check_exact_sum(cohort, step, lost, integers):
    gone = set(np.random.default_rng(lost).permutation(cohort)[:lost].tolist())
    round = Round(cohort).play(vanishing({step: gone}))
    summed = [number for number in range(cohort) if step is Reveal or number not in gone]
    assert round.closed.committed and sorted(map(int, round.closed.accepted)) == summed
    maskers = [int(envelope.token) for envelope in round.sent(Relay)]
    plain = dict(zip(maskers, integers["each"], strict=True))
    assert np.array_equal(integers["sum"], sum(plain[number] for number in summed))
    assert np.allclose(round.weights, round.deltas[summed].mean(0), rtol=0, atol=2 / 32767)
    assert not round.server.tickets
    return round


@pytest.mark.parametrize("lost", [0, 1, 6])
@pytest.mark.parametrize("step", STEPS)
def test_the_sum_is_exact_whenever_devices_vanish(step, lost, integers):
    check_exact_sum(20, step, lost, integers)


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_the_sum_is_exact_on_a_sparse_graph(step, integers):
    roster = check_exact_sum(200, step, 60, integers).sent(Roster)[0].message
    assert roster.circle_size < roster.members / 2


def test_devices_may_vanish_at_every_step_of_one_round():
    round = Round(20).play(vanishing({Keys: {0}, Shares: {1, 2}, Upload: {3, 4}, Reveal: {5}}))
    assert np.allclose(round.weights, round.deltas[5:].mean(0), rtol=0, atol=2 / 32767)
    assert round.closed.metrics["secure_vanished"] == 4


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("cohort", "bits"), [(16, 16), (17, 16), (8, 2), (9, 4), (2, 8)])
def test_a_whole_cohort_at_its_extreme_does_not_wrap(cohort, bits, sign, integers):
    round = Round(cohort, {} if bits == 16 else {"compression.uplink": {"kind": "quantize", "bits": bits}})
    round.deltas[:] = sign * np.finfo(np.float32).max
    round.play()
    assert (integers["sum"] == sign * cohort * (2 ** (bits - 1) - 1)).all()
    assert round.closed.metrics["secure_clipped"] == 1


@pytest.mark.parametrize("step", STEPS)
def test_below_the_threshold_too_few_shares_leave_the_devices(step):
    round = Round(20).play(vanishing({step: set(range(7))}))
    assert not round.closed.committed and not round.weights.any() and not round.server.tickets
    # 14 shares recover a secret, and none is asked for if the loss comes earlier.
    assert len(round.sent(Reveal)) == (13 if step is Reveal else 0)


def test_no_share_is_asked_for_once_too_few_are_known_to_be_left():
    def leave_after_upload(envelope):
        leaves = isinstance(envelope.message, Upload) and int(envelope.token) < 4
        return [envelope, Envelope(envelope.token, Gone())] if leaves else [envelope]

    round = Round(10).play(leave_after_upload)
    assert not round.closed.committed and not round.sent(Unmask)


@pytest.mark.parametrize("step", [Shares, Upload])
def test_a_silent_device_is_left_behind_at_the_timeout(step):
    round = Round(10, {"secure_aggregation.timeout": "5 s"}).play(vanishing({step: {0}}, silently=True))
    assert not round.server.closed and round.server.next_deadline(0) == 5 * SECOND
    round.carry(round.answers(round.server.tick(5 * SECOND)), 5 * SECOND)
    assert round.devices[0].ending.verdict is Verdict.LATE
    assert round.closed.metrics["secure_seconds"] == round.closed.metrics["secure_stalled_seconds"] == 5
    assert np.allclose(round.weights, round.deltas[1:].mean(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("selector", "due"), [("first_come", 5 * SECOND), ("oracle", NEVER)])
def test_the_deadline_is_the_timeout_except_for_the_oracle(selector, due):
    round = Round(3, {"server.deadline": "5 s", "server.selector": selector})
    round.play(vanishing({Upload: {0}}, silently=True))
    assert round.server.next_deadline(0) == due


def test_the_first_to_finish_form_the_group():
    round = Round(10, {"server.over_selection": 1.3}).play()
    assert [device.ending.verdict for device in round.devices] == [Verdict.ACCEPTED] * 10 + [Verdict.LATE] * 3


def test_repeated_envelopes_count_once():
    assert np.array_equal(
        Round(6).play(lambda envelope: [envelope, envelope]).weights, Round(6).play().weights
    )


def test_updates_buffers_and_losses_are_weighted_by_examples():
    round = Round(4, layout=Layout({"weight": (50,)}, {"running_mean": (3,)}))
    round.examples = [0, 1, 30, 900]
    round.deltas[:, 50:] = [[7], [-300], [2000], [55]]
    round.play()
    assert np.allclose(round.weights, np.average(round.deltas, 0, round.examples), rtol=1e-6, atol=2e-4)
    assert round.closed.metrics["train_loss"] == pytest.approx(np.average(range(4), None, round.examples))


def test_a_round_of_empty_devices_changes_nothing():
    round = Round(3)
    round.examples = [0] * 3
    assert round.play().closed.committed and not round.weights.any()


def test_an_update_that_is_not_finite_is_withdrawn():
    round = Round(6)
    round.deltas[2, 5] = math.nan
    assert round.play().devices[2].ending.verdict is Verdict.REJECTED
    assert np.allclose(round.weights, np.delete(round.deltas, 2, 0).mean(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *((kind, lambda envelope: Envelope("0", envelope.message, envelope.body[:-1])) for kind in STEPS[:3]),
        (Keys, lambda envelope: Envelope("0", envelope.message, bytes(64))),
        (Keys, lambda envelope: Envelope("0", Keys(-1), envelope.body)),
        (Keys, lambda envelope: Envelope("0", Upload(1, 0.0), bytes(404))),
    ],
)
def test_a_malformed_envelope_costs_only_its_sender(kind, change):
    round = Round(6).play(lambda it: [change(it) if it.token == "0" and type(it.message) is kind else it])
    assert round.devices[0].ending.verdict is Verdict.REJECTED
    assert np.allclose(round.weights, round.deltas[1:].mean(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", STEPS[1:])
def test_garbage_abandons_the_round_and_leaves_the_model(kind):
    def garble(envelope):
        garbled = envelope.token == "0" and isinstance(envelope.message, kind)
        return [Envelope("0", envelope.message, b"\x01" * len(envelope.body)) if garbled else envelope]

    round = Round(6).play(garble)
    assert not round.closed.committed and not round.weights.any()


def test_a_device_reveals_one_kind_of_share_once():
    round = Round(6).play(vanishing({Reveal: set(range(6))}, silently=True))
    assert round.devices[0].receive(Envelope("0", Unmask(b"\x7c"))) is None


def test_a_device_refuses_a_group_below_its_own_threshold():
    real = Round(6).play().sent(Roster)[0]
    waiting = Round(6).play(vanishing({Keys: set(range(6))}, silently=True)).devices[0]
    small = replace(real.message, place=0, members=2, circle_size=2, quorum=2)
    assert waiting.receive(Envelope("0", small, real.body[:128])).message == Withdraw()


def test_deployed_keys_do_not_come_from_the_seed():
    def keys(deployed):
        round = Round(3, deployed=deployed).play()
        assert np.allclose(round.weights, round.deltas.mean(0), rtol=0, atol=1e-4)
        return round.sent(Keys)[0].body

    assert keys(False) == keys(False) and keys(True) != keys(True)


def test_under_privacy_counts_and_losses_are_not_sent():
    round = Round(4, {"privacy.clip": 2, "privacy.noise_multiplier": 0})
    round.examples = [1, 2, 3, 400]
    assert {envelope.message for envelope in round.play().sent(Keys)} == {Keys(1)}
    assert not {"train_loss", "secure_clipped"} & set(round.closed.metrics)
    assert np.allclose(round.weights, round.deltas.mean(0), rtol=0, atol=1e-4)
