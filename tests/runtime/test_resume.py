import errno
import os
import shutil
import subprocess
import sys

import pytest
from support import DIGITS, TIMING, write_profile

import fedsim
from fedsim.runtime.checkpoint import NAME
from fedsim.state.files import decode_blocks
from fedsim.state.snapshot import read_snapshot

BUSY = {"population.size": 10**6, "network.server_ingress": "2 Mbit/s", "evaluation.every": 4}
KINDS = {
    "synchronous": BUSY | {"server.over_selection": 1.5},
    "buffered": BUSY | {"server": {"mode": "fedbuff", "concurrency": 30, "buffer": 5}},
    "private": BUSY
    | {"privacy": {"clip": 0.5, "noise_multiplier": 0.5, "delta": 1e-7, "max_participations": 2}},
}


def assert_same(run, undisturbed):
    for key in ("model_sha256", "virtual_seconds", "bytes_up", "attempts", "epsilon"):
        assert run.summary[key] == undisturbed.summary[key]
    assert run.attempts.equals(undisturbed.attempts)
    assert run.rounds.drop(columns="wall_seconds").equals(undisturbed.rounds.drop(columns="wall_seconds"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_run_can_be_extended(simulate, kind):
    folder = simulate(DIGITS, KINDS[kind]).folder
    longer = KINDS[kind] | {"stop.rounds": 9}
    assert_same(simulate(DIGITS, longer, out=folder, resume=True), simulate(DIGITS, longer))


def test_a_changed_scenario_is_refused_by_its_key(simulate):
    with pytest.raises(fedsim.InputError, match=r"server.cohort was 10 and is now 11"):
        simulate(TIMING, {"server.cohort": 11}, out=simulate(TIMING).folder, resume=True)


def test_a_checkpoint_with_a_flipped_bit_is_refused_and_nothing_changes(simulate):
    folder = simulate(TIMING).folder
    content = bytearray((folder / NAME).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / NAME).write_bytes(content)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(fedsim.InputError, match=r"checkpoint\.bin: is damaged"):
        simulate(TIMING, {"stop.rounds": 5}, out=folder, resume=True)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_disk_is_a_clear_error_and_leaves_the_checkpoint_whole(simulate, monkeypatch):
    class FillsTheDisk(fedsim.Callback):
        def on_round(self, round):
            if round.round == 4:
                patch.setattr(os, "fsync", no_space)

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = simulate(TIMING).folder
    longer = {"stop.rounds": 8, "run.checkpoint_every": "1 ns"}
    with monkeypatch.context() as patch, pytest.raises(fedsim.FedsimError, match="No space left"):
        simulate(TIMING, longer, out=folder, resume=True, callbacks=[FillsTheDisk()])
    assert_same(simulate(TIMING, longer, out=folder, resume=True), simulate(TIMING, longer))


# Forking from a process that has imported everything saves five seconds for each kill.
KILLER = """
import os, random, signal, sys, time
import fedsim, fedsim.learning.task, fedsim.studies.run, pandas
scenario, folder = sys.argv[1:]
moments, kills = random.Random(1), 0
fedsim.run(scenario, {"stop.rounds": 1}, out=folder + "-warm")
while kills < 20:
    started, starts = os.pipe()
    if (child := os.fork()) == 0:
        class Started(fedsim.Callback):
            def on_start(self, *arguments):
                os.write(starts, b"!")
        try:
            fedsim.run(scenario, out=folder, resume=True, callbacks=[Started()])
        finally:
            os._exit(0)
    os.close(starts)
    assert os.read(started, 1)
    time.sleep(moments.uniform(0, 0.12))
    os.kill(child, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    kills += 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_twenty_kills_change_nothing(simulate, tmp_path, kind):
    overrides = KINDS[kind] | {"stop.rounds": 150, "run.checkpoint_every": "10 ms"}
    undisturbed = simulate(DIGITS, overrides)
    folder = tmp_path / "killed"
    killer = [sys.executable, "-c", KILLER, undisturbed.folder / "scenario.toml", folder]
    # A forked process would wait for ever for the threads of OpenMP.
    subprocess.run(killer, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=300)
    assert (folder / NAME).exists()
    assert_same(simulate(DIGITS, overrides, out=folder, resume=True), undisturbed)


def test_an_edited_profile_is_refused(simulate, tmp_path):
    keys = {"population.profile": write_profile(tmp_path)}
    folder = simulate(TIMING, keys).folder
    write_profile(tmp_path, {"uplink": "1 Mbit/s"})
    with pytest.raises(fedsim.InputError, match=r"population\.profile"):
        simulate(TIMING, keys, out=folder, resume=True)


@pytest.mark.parametrize("stop", [{"rounds": 2}, {"virtual_time": "1 ms"}, {"accuracy": 0.01}], ids=str)
def test_a_stop_that_has_been_passed_is_refused(simulate, stop):
    with pytest.raises(fedsim.InputError, match="already run past"):
        simulate(DIGITS, {"stop": stop}, out=simulate(DIGITS).folder, resume=True)


def test_the_checkpoint_of_another_scenario_is_refused(simulate):
    folder = simulate(TIMING).folder
    shutil.copy(simulate(TIMING, {"server.selector": "uniform"}).folder / NAME, folder)
    with pytest.raises(fedsim.InputError, match=r"selector it holds uniform, and not stateless"):
        simulate(TIMING, out=folder, resume=True)


def test_a_checkpoint_keeps_only_the_attempts_in_flight(simulate, tmp_path):
    keys = {
        "population.profile": write_profile(tmp_path, {"dropout": "0.01/h", "compute": "1 s/example"}),
        "server.cohort": 500,
    }
    run = simulate(TIMING, keys | {"stop.rounds": 12, "server.over_selection": 1.1})
    with (run.folder / NAME).open("rb") as file:
        file.readline()
        simulation = read_snapshot(decode_blocks(file)).values["simulation"]
    stored = simulation.values["fleet"].values["arrays"].records.attempt
    assert sorted(stored) == sorted(run.attempts.attempt[run.attempts.outcome == "unfinished"])
    assert len(simulation.values["events"].values["entries"][1]) < 20
