"""The commands as separate processes, through mosquitto with TLS."""

import ast
import signal
import stat
import sys

import numpy as np
import pytest
from runtime.deploy.rig import Rig, misbehave, wait_for
from support import DIGITS, ROOT, TIMING, command, write_profile

from fedsim.errors import InputError
from fedsim.results.saved_run import Run
from fedsim.runtime.mqtt.access import load_access
from fedsim.runtime.mqtt.broker_files import write_broker_files
from fedsim.runtime.mqtt.brokers import find_mosquitto
from fedsim.scenario.load import load_scenario
from fedsim.scenario.world.profile import load_profile

EXAMPLE = ROOT / "examples/paho_client.py"


@pytest.fixture
def deploy(tmp_path, preloaded):
    try:
        find_mosquitto()
    except InputError:
        pytest.skip("needs mosquitto")
    rigs = []

    def start(base, size, tier=None, certificates=False, **tables):
        population = {
            "size": size,
            "profile": write_profile(tmp_path, tier or {}),
            "check_in_interval": "0.5 s",
        }
        common = {"population": population, "report": {"enabled": False}, "network": {"keep_alive": "10 s"}}
        rigs.append(Rig(tmp_path, base | common | tables, certificates))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()


def own_data(path, part):
    from sklearn.datasets import load_digits

    digits = load_digits()
    np.savez(path, inputs=np.float32(digits.images[part] / 16), labels=digits.target[part])
    return path


def test_broker_init_keeps_secrets_private_and_overwrites_nothing(tmp_path):
    write_broker_files(tmp_path / "keys", "broker.example", "127.0.0.1", 8883, 2, False)
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in tmp_path.rglob("*"))
    accesses = [load_access(path, load_scenario(TIMING)) for path in tmp_path.glob("keys/*/access.toml")]
    passwords = {access.options["password"] for access in accesses}
    shown = repr(accesses) + "".join(path.read_text() for path in tmp_path.glob("keys/broker/*"))
    assert len(passwords) == 3 and not any(password in shown for password in passwords)
    lines = (tmp_path / "keys/broker/mosquitto-3.conf").read_text().splitlines()
    options = {line.partition(" ")[0] for line in lines}
    assert options & {"acl_file", "password_file", "plugin_opt_acl_file"} == {"plugin_opt_acl_file"}
    with pytest.raises(InputError, match="already exists"):
        write_broker_files(tmp_path / "keys", "broker.example", "127.0.0.1", 8883, 2, False)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('broker = "mqtt://h"\nusername = "u"\npassword = 271828', "in quotes"),
        ('broker = "mqtt://h"\nusername = "u"\npasword = "271828"', "did you mean 'password'"),
        ('broker = "http://u:271828@h"', "not an mqtt"),
        ('broker = "u:271828@h"', "mqtt://"),
        ('broker = "mqtt://h"\nauthority = "access.toml"', "need an mqtts"),
        ('broker = "mqtts://h"\nauthority = "access.toml"', "PEM"),
    ],
)
def test_a_wrong_access_file_is_explained_without_its_secret(tmp_path, text, problem):
    (tmp_path / "access.toml").write_text(text)
    with pytest.raises(InputError, match=problem) as error:
        load_access(tmp_path / "access.toml", load_scenario(TIMING))
    assert "271828" not in str(error.value)


def test_the_example_needs_only_paho_and_numpy():
    nodes = [
        node for node in ast.parse(EXAMPLE.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    modules = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in nodes}
    assert modules - sys.stdlib_module_names == {"numpy", "paho"}


@pytest.mark.slow
def test_the_example_and_a_device_learn_from_their_own_files(deploy, tmp_path):
    task = DIGITS["task"] | {"model": {"kind": "mlp", "hidden": []}}
    tables = {"task": task, "server": {"cohort": 2}, "training": {"learning_rate": 0.2}}
    rig = deploy(DIGITS, 2, certificates=True, report={"enabled": True}, **tables)
    rig.broker()
    # The example has nine times the weight, so the accuracy is its doing.
    example = rig.start(sys.executable, EXAMPLE, rig.device_access, own_data(tmp_path / "a.npz", slice(900)))
    device = rig.fedsim("device", "--data", own_data(tmp_path / "b.npz", slice(900, 1000)))
    for process in (rig.serve(), example, device):
        process.succeeds()
    run = Run(rig.out)
    assert run.summary["accuracy"] > 0.85 and (rig.out / "report.html").exists()
    assert sorted(zip(run.attempts.tier, run.attempts.examples, strict=True)) == [
        *[("device", 100)] * 3,
        *[("paho", 900)] * 3,
    ]
    assert [tier.name for tier in load_profile(str(rig.out / "observed-profile.toml")).tiers] == [
        "device",
        "paho",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("certificates", [False, True])
def test_bad_messages_are_refused_while_the_round_goes_on(deploy, certificates):
    task = {"model": {"kind": "size", "bytes": "300 kB"}}
    rig = deploy(TIMING, 3, certificates=certificates, task=task, server={"cohort": 3}, stop={"rounds": 1})
    rig.broker()
    server = rig.serve()
    tokens = misbehave(rig)
    assert not rig.leaked(tokens)
    rig.fedsim("fleet").succeeds()
    server.succeeds()
    assert Run(rig.out).attempts.outcome.tolist() == ["aggregated"] * 3 and not rig.leaked(tokens)


@pytest.mark.slow
def test_wrong_credentials_and_a_strange_broker_are_named(deploy, tmp_path):
    rig = deploy(TIMING, 10)
    rig.broker()
    write_broker_files(tmp_path / "other", "127.0.0.1", "127.0.0.1", rig.port, 1, False)
    rig.device_access.write_text(rig.device_access.read_text().replace('password = "', 'password = "x'))
    for access, problem in (
        (rig.device_access, "refused the credentials"),
        (tmp_path / "other/device-0/access.toml", "is not trusted"),
    ):
        result = command("device", rig.scenario, "--access", access, "--number", 0, cwd=tmp_path)
        assert result.returncode == 2 and problem in result.stderr and "Traceback" not in result.stderr


PRIVACY = {"clip": 1, "noise_multiplier": 0.05, "delta": 1e-5}
FEATURES = {
    "secure": {"server": {"cohort": 8}, "secure_aggregation": {"enabled": True}, "privacy": PRIVACY},
    "buffered": {
        "server": {"mode": "fedbuff", "concurrency": 10, "buffer": 8},
        "compression": {"uplink": ["top_k", "quantize"], "downlink": "half", "error_feedback": True},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("features", FEATURES)
def test_a_fleet_learns_through_a_broker_kill_and_a_server_kill(deploy, features):
    tables = {"training": {"epochs": 5, "learning_rate": 0.2}, "stop": {"rounds": 10}, **FEATURES[features]}
    rig = deploy(DIGITS, 12, {"compute": "5 ms/example"}, **tables)
    broker = rig.broker()
    fleet = rig.fedsim("fleet")
    server = rig.serve()
    server.says("Round 2")
    wait_for(lambda: rig.metric("open_attempts"), "an attempt")
    broker.end()
    rig.broker()
    server.says("Round 4")
    wait_for(lambda: rig.metric("open_attempts"), "an attempt")
    server.end()
    before = (rig.out / "rounds.csv").read_text().splitlines()
    rig.serve("--resume").succeeds()
    fleet.succeeds()
    run = Run(rig.out)
    assert (
        run.rounds["round"].tolist() == list(range(1, 11)) and run.summary["accuracy"] > 0.4
    )  # chance is 0.1
    assert [
        row.split(",")[-2:] for row in (rig.out / "rounds.csv").read_text().splitlines()[: len(before)]
    ] == [row.split(",")[-2:] for row in before]
    assert (run.attempts.outcome == "aggregated").sum() == run.summary["updates"]
    assert run.rounds.bytes_up.sum() == run.attempts.bytes_up.sum() == run.summary["bytes_up"]
    if features == "secure":
        spent = run.metrics[run.metrics.metric == "epsilon"].value
        assert len(spent) == 10 and (np.diff(spent) > 0).all()


@pytest.mark.slow
def test_a_stopped_server_resumes_and_a_restarted_device_keeps_its_cap(deploy):
    rig = deploy(TIMING, 1, server={"cohort": 1}, stop={"rounds": 1})
    capped = ("--number", 0, "--set", "population.max_participations=2")
    rig.broker()
    server = rig.serve()
    rig.fedsim("device", *capped).succeeds()
    server.succeeds()
    server = rig.serve("--resume", "--set", "stop.rounds=5")
    for _ in range(2):
        device = rig.fedsim("device", *capped)
        device.succeeds()
        assert "has made the 2 attempts" in device.output
    server.send_signal(signal.SIGTERM)
    assert server.wait(100) == 1
    summary = Run(rig.out).summary
    assert (summary["status"], summary["rounds"], summary["attempts"]) == ("interrupted", 2, 2)
    server = rig.serve("--resume", "--set", "stop.rounds=3")
    rig.fedsim("fleet").succeeds()
    server.succeeds()
    run = Run(rig.out)
    assert run.attempts["round"].tolist() == run.rounds["round"].tolist() == [1, 2, 3]
