import multiprocessing.spawn
import os
import signal
import socket
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings

import fedsim
from fedsim.cli.main import main
from fedsim.garbage import collect_rarely

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
collect_rarely()


@pytest.fixture(scope="session")
def preloaded_programs():
    """A folder with a `python` and a `fedsim` that start with the large libraries already imported."""
    scripts = Path(__file__).with_name("preloaded")
    with (
        tempfile.TemporaryDirectory() as name,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        folder = Path(name)
        listener.bind(f"{folder}/socket")
        listener.listen()
        python = f'"{sys.executable}" -I -S "{scripts}/python.py" {folder}/socket {folder}/python'
        fedsim = f'{python} "{Path(sys.executable).with_name("fedsim")}"'
        for program, line in {"python": python, "fedsim": fedsim}.items():
            (folder / program).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
            (folder / program).chmod(0o700)
        words = [sys.executable, scripts / "server.py", str(listener.fileno())]
        with subprocess.Popen(words, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield folder


@pytest.fixture
def preloaded(preloaded_programs, monkeypatch):
    """Python processes that the test starts, and theirs, start in a fraction of the time.

    They are no children of the test, and share none of its limits or namespaces. So this is not for Ray or
    Flower, nor for a test of imports, memory or process groups. Nor do their libraries see
    variables that they read on import, such as OMP_NUM_THREADS.
    """
    python = str(preloaded_programs / "python")
    monkeypatch.setattr(sys, "executable", python)
    monkeypatch.setattr(multiprocessing.spawn, "_python_exe", os.fsencode(python))
    monkeypatch.setenv("PATH", str(preloaded_programs), prepend=os.pathsep)


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """`fedsim.run` into a new folder, without the report, which takes most of a small run's time."""
    monkeypatch.setattr("fedsim.studies.run.write_report", lambda *arguments, **options: None)
    numbers = count()

    def run(scenario, overrides=None, **options):
        return fedsim.run(scenario, overrides, **{"out": tmp_path / f"run-{next(numbers)}"} | options)

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """The `fedsim` command in this process. Returns its exit status, its output and its errors."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedsim", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call
