import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tomli_w
import torch
from support import DIGITS

import fedsim
from fedsim.errors import InputError
from fedsim.runtime.sim.training import ChunkedTraining, even_chunks

NET = """
import os
from pathlib import Path

from torch import nn

class Net(nn.Module):
    def __init__(self, normalised=False):
        super().__init__()
        middle = [nn.BatchNorm1d(16), nn.Dropout1d(0.1)] if normalised else []
        self.layers = nn.Sequential(nn.Linear(64, 16), *middle, nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 10))

    def forward(self, x):
        return self.layers(x.flatten(1))

def loss(outputs, labels):
    folder = Path(__file__).parent
    (folder / f"trained.{os.getpid()}").touch()
    if "RAY_RAYLET_PID" in os.environ and not (folder / "died").exists():
        (folder / "died").touch()
        os._exit(1)  # in the middle of a chunk
    return nn.functional.cross_entropy(outputs, labels)
"""
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && "$@"', "sh"]


def write_scenario(folder, normalised=False):
    (folder / "net.py").write_text(NET)
    model = {"kind": "net.py:Net", "normalised": normalised}
    task = {"dataset": "digits", "examples_per_device": 21, "model": model, "loss": "net.py:loss"}
    values = DIGITS | {"task": task, "report": {"enabled": False}, "stop": {"rounds": 4}}
    (folder / "mine.toml").write_text(tomli_w.dumps(values))
    return folder / "mine.toml"


@pytest.mark.parametrize(("normalised", "path"), [(False, "stacked"), (True, "plain")])
def test_the_model_is_the_same_with_any_number_of_workers(tmp_path, simulate, normalised, path):
    scenario = write_scenario(tmp_path, normalised)
    one, three = (simulate(scenario, {"run.workers": count}).summary for count in (1, 3))
    assert one["model_sha256"] == three["model_sha256"] and one["training_path"] == path


@pytest.mark.parametrize(
    "overrides",
    [
        {"server.mode": "fedbuff", "server.concurrency": 30, "server.buffer": 5, "stop.rounds": 20},
        {"secure_aggregation.enabled": True},
    ],
)
def test_training_ahead_changes_no_result(simulate, monkeypatch, overrides):
    overrides = overrides | {"population.check_in_interval": "10 s"}
    found_started = []
    prepare = ChunkedTraining.prepare

    def watched(training, tokens):
        found_started.extend(training._pending[token].chunk is not None for token in tokens)
        prepare(training, tokens)

    monkeypatch.setattr(ChunkedTraining, "prepare", watched)
    ahead = simulate(DIGITS, overrides)
    started_ahead = sum(found_started)
    found_started.clear()
    monkeypatch.setattr(ChunkedTraining, "_train_ahead", lambda *arguments: None)
    late = simulate(DIGITS, overrides)
    assert started_ahead > sum(found_started)
    assert ahead.summary["model_sha256"] == late.summary["model_sha256"]
    assert ahead.attempts.equals(late.attempts)


def test_the_compiled_trainer_and_the_stack_learn_the_same(simulate):
    overrides = {"task.partition": "dirichlet", "training.epochs": 5}
    compiled = simulate(DIGITS, overrides)
    overrides["training.compiled"] = False
    assert compiled.rounds.loss.tolist() == pytest.approx(
        simulate(DIGITS, overrides).rounds.loss.tolist(), 1e-5
    )


def test_a_run_from_before_the_compiled_trainer_resumes_without_it(tmp_path):
    stacked = {"training.compiled": False}
    whole = fedsim.run(DIGITS, stacked, out=tmp_path / "whole")
    folder = fedsim.run(DIGITS, stacked | {"stop.rounds": 1}, out=tmp_path / "parts").folder
    (folder / "inputs.json").unlink()
    stored = folder / "scenario.toml"
    stored.write_text(stored.read_text().replace("compiled = false\n", ""))
    resumed = fedsim.run(DIGITS, out=folder, resume=True)
    assert resumed.summary["model_sha256"] == whole.summary["model_sha256"]


def test_chunks_are_even_and_within_the_limit():
    assert [even_chunks(*each) for each in ((200, 50), (100, 13), (50, 6), (1, 50), (7, 1))] == [
        50,
        10,
        5,
        1,
        1,
    ]


def test_a_gpu_that_is_not_there_is_named(simulate):
    with pytest.raises(InputError, match="there is no cuda:99"):
        simulate(DIGITS, {"run.device": "cuda:99"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu_is_close_to_one_on_the_cpu(simulate):
    cpu, gpu = (simulate(DIGITS, {"run.device": device}) for device in ("cpu", "cuda"))
    assert gpu.rounds.loss.tolist() == pytest.approx(cpu.rounds.loss.tolist(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_two_nodes_give_the_same_model_although_workers_die(tmp_path, simulate):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("Ray probes outside addresses, so it needs a network namespace")
    scenario = write_scenario(tmp_path)
    words = [*ISOLATED, sys.executable, Path(__file__).with_name("on_a_cluster.py"), scenario, tmp_path]
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short}
        environment["RAY_worker_niceness"] = "0"  # or the other tests would leave its workers no CPU
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    expected = simulate(scenario).summary["model_sha256"]
    seen = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"run"')))
    assert seen == {"run": expected, "sweep": expected, "killed": 1}
    assert (tmp_path / "died").exists()
