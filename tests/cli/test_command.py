import json
import os
import signal
import subprocess
import sys
import time

import pytest
import tomli_w
from support import TIMING, command

from fedsim.results.saved_run import Run


@pytest.fixture
def scenario(tmp_path):
    path = tmp_path / "small.toml"
    path.write_text(tomli_w.dumps(TIMING))
    return path


def test_a_run_writes_its_folder_and_never_overwrites_it(scenario, tmp_path):
    result = command("run", scenario, cwd=tmp_path)
    folder = tmp_path / "runs" / "small-1"
    assert result.returncode == 0
    assert "report.html" in result.stdout
    assert "<svg" in (folder / "report.html").read_text()
    before = (folder / "summary.json").read_bytes()
    again = command("run", scenario, "--out", folder)
    assert (again.returncode, (folder / "summary.json").read_bytes()) == (2, before)
    assert "already exists" in again.stderr


def test_bad_input_is_one_line(scenario):
    result = command("run", scenario, "--set", "server.deadline=5")
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "server.deadline" in result.stderr


def test_ctrl_c_leaves_a_readable_folder(scenario, tmp_path):
    folder = tmp_path / "run"
    words = [sys.executable, "-m", "fedsim", "run", scenario, "--out", folder, "--set", "stop.rounds=1000000"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while not (folder / "rounds.csv").exists() or (folder / "rounds.csv").read_text().count("\n") < 3:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    run = Run(folder)
    assert (process.returncode, run.summary["status"]) == (1, "interrupted")
    assert (len(run.rounds), len(run.attempts)) == (run.summary["rounds"], run.summary["attempts"])


def test_a_timing_only_run_never_loads_torch(tmp_path):
    script = f"import fedsim, sys; fedsim.run({TIMING!r}); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_the_default_scenario_learns(tmp_path, preloaded):
    assert command("run", "digits", "--out", tmp_path).returncode == 0
    assert json.loads((tmp_path / "summary.json").read_text())["accuracy"] >= 0.9


def test_names_that_nearly_match_are_pointed_out_on_any_terminal(tmp_path):
    (tmp_path / "trace.csv").write_text("device,start,end\nzoë,0,10\nZoë,20,30\n", encoding="utf-8")
    shown = command(
        "trace", "inspect", tmp_path / "trace.csv", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert shown.returncode == 0 and "taken as different devices" in shown.stdout
