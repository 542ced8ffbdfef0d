"""Devices of the first release with today's server, and today's devices with that release's server."""

import io
import subprocess
import sys
import tarfile

import pytest
from runtime.deploy.rig import Rig
from support import ROOT, TIMING, write_profile

import fedsim

RELEASE = "9e2200d"
LAUNCH = (
    "import sys, runpy; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('fedsim', run_name='__main__')"
)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "fedsim"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("server", ["released", "current"])
def test_both_releases_work_together(tmp_path, released, server, preloaded):
    tables = {
        "population": {"size": 4, "profile": write_profile(tmp_path), "check_in_interval": "0.3 s"},
        "task": {"model": {"kind": "size", "bytes": "1 MB"}, "examples_per_device": 20},
        "server": {"cohort": 4},
        "secure_aggregation": {"enabled": True},
        "report": {"enabled": False},
    }
    with Rig(tmp_path, TIMING | tables) as rig:

        def earlier(command, access, *words):
            return rig.start(
                sys.executable, "-c", LAUNCH, released, command, rig.scenario, "--access", access, *words
            )

        rig.broker()
        processes = [
            earlier("fleet", rig.device_access, "--devices", 2),
            rig.fedsim("fleet", "--first", 2, "--devices", 2),
            earlier("serve", tmp_path / "keys/server/access.toml", "--out", rig.out)
            if server == "released"
            else rig.serve("--set", "deployment.connections=2"),
        ]
        for process in processes:
            process.succeeds()
    run = fedsim.load(rig.out)
    assert run.rounds.updates.tolist() == [4, 4, 4] and "malformed" not in run.summary["refused_messages"]
    assert (rig.out / "inputs.json").exists() == (server == "current")
    assert any(note.startswith("In 6 attempts") for note in run.summary["notes"]) == (server == "current")
