"""Every stored file resumes to the result that its writer gave, whatever is renamed in the code."""

import os
import re
import shutil
import subprocess
import sys
from itertools import count

import pytest
from compatibility import stored
from support import ROOT

import fedsim
from fedsim.state import format1

CASES = [(kind, name) for kind in stored.RESUMES for name in stored.fixtures(kind)]


@pytest.mark.parametrize(("kind", "name"), CASES, ids=[name for _, name in CASES])
def test_it_resumes_to_the_result_that_its_writer_gave(kind, name, tmp_path):
    stored.RESUMES[kind](name, tmp_path)


class Killed(BaseException):
    pass


def kills(name, tmp_path, monkeypatch, resume):
    """Copies of a fixture, whose resume was killed just before its first, second, ... sync to the disk."""
    for last in count():
        folder, expected = stored.copy_of(name, tmp_path / str(last))
        syncs = count()

        def fsync(descriptor, syncs=syncs, last=last):
            if next(syncs) == last:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "fsync", fsync)
            resume(folder)
        upgraded = not (folder / "checkpoint.bin").read_bytes().startswith(format1.HEADER)
        yield folder, expected
        if upgraded:
            return


def test_a_simulation_that_is_killed_during_its_upgrade_loses_nothing(tmp_path, monkeypatch):
    def resume(folder, rounds=4):
        scenario = tmp_path / "scenario.toml"
        if not scenario.exists():
            shutil.copy(folder / "scenario.toml", scenario)
        return fedsim.run(scenario, {"stop.rounds": rounds}, out=folder, resume=True)

    for folder, expected in kills("format-1/simulations/dated-trace", tmp_path, monkeypatch, resume):
        stored.assert_as_expected(resume(folder, expected["rounds"]), expected)


def test_a_server_that_is_killed_during_its_upgrade_loses_no_update(tmp_path, monkeypatch):
    def resume(folder):
        stored.serve(folder, [])

    for folder, expected in kills("format-1/deployments/plain", tmp_path, monkeypatch, resume):
        stored.assert_served_as_expected(folder, expected)


def test_a_damaged_journal_is_refused_by_name(tmp_path):
    folder, _ = stored.copy_of("format-2/deployments/plain", tmp_path)
    [journal] = folder.glob("journal-*.bin")
    journal.write_bytes(journal.read_bytes().replace(b"upload", b"uploae", 1))
    with pytest.raises(fedsim.InputError, match=rf"{journal.name}: is damaged.* Remove it to go on"):
        stored.serve(folder, [])


def test_a_run_of_format_1_cannot_be_resumed_with_a_later_behaviour(tmp_path):
    folder, _ = stored.copy_of("format-1/simulations/adagrad-oort", tmp_path)
    assert fedsim.load(folder).scenario.server.selector.clock == "windows"
    with pytest.raises(fedsim.InputError, match=r"selector\.clock was 'windows' and is now 'rounds'"):
        fedsim.run(folder / "scenario.toml", {"server.selector.clock": "rounds"}, out=folder, resume=True)


def renamed_copy(target):
    """The source as a careless search and replace leaves it, with a module moved as well."""
    shutil.copytree(ROOT / "fedsim", target / "fedsim", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("broker", "device_profiles"):
        shutil.copytree(ROOT / name, target / "fedsim" / name, dirs_exist_ok=True)
    (target / "fedsim/world/population/arrivals.py").rename(target / "fedsim/world/moved.py")
    sources = {path: path.read_text() for path in target.rglob("*.py")}
    stored_classes = "\n".join(text for text in sources.values() if "@stored_as(" in text)
    attributes = set(re.findall(r"self\.(_[a-z]\w*)(?:: .+)? = ", stored_classes))
    classes = set(re.findall(r"(?ms)^@stored_as\(.*?^class (\w+)", stored_classes))
    # The tests and plug-ins use these.
    names = (attributes | classes) - {*fedsim.__all__, "Server", "_now"}
    assert len(names) > 250
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    for path, text in sources.items():
        moved = text.replace("fedsim.world.population.arrivals ", "fedsim.world.moved ")
        path.write_text(pattern.sub(r"\1Renamed", moved))


@pytest.mark.slow
def test_renaming_attributes_and_classes_and_moving_a_module_break_no_stored_file(tmp_path, preloaded):
    renamed_copy(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, stored.__file__], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(str(tmp_path))
