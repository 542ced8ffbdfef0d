import json
import os

import pandas as pd
import pytest
import tomli_w
from support import DIGITS, TIMING, command

from fedsim import compare
from fedsim.errors import InputError
from fedsim.scenario.grid import grid_points, parse_grid
from fedsim.studies.sweep import sweep

QUIET = {"report.enabled": False, "run.workers": 1}


def points(*grid, seeds=1, source=TIMING, **overrides):
    return grid_points(source, QUIET | overrides, parse_grid(grid), seeds)


def test_values_are_parted_at_commas_outside_brackets_and_quotes():
    grid = parse_grid(["a = 1, 2,1,", 'b=x,{kind="y", n=[1,2]},"p,q",10 MB', "a=0.5", "c=[8],[8,4]"])
    assert grid == {
        "a": [1, 2, 0.5],
        "b": ["x", {"kind": "y", "n": [1, 2]}, "p,q", "10 MB"],
        "c": [[8], [8, 4]],
    }


def test_every_combination_gets_each_seed_and_a_folder_of_its_own():
    found = points("server.cohort=5,8", "task.model.bytes=1 kB,1  kB", seeds=2)
    assert [(each.scenario.server.cohort, each.scenario.seed) for each in found[::2]] == [
        (5, 1),
        (8, 1),
        (5, 2),
        (8, 2),
    ]
    assert len({each.name for each in found}) == 8
    assert [each.name for each in points("seed=7,9", "server.cohort=5")] == [
        f"cohort=5,seed={n}" for n in (7, 9)
    ]
    assert "/" not in points("network.server_ingress=8 Mbit/s")[0].name


@pytest.mark.parametrize(
    ("grid", "seeds", "message"),
    [
        ("server.cohrt=5,8", 1, "cohort"),
        ("server.mode=sync,fedbuf", 1, "fedbuff"),
        ("server.cohort", 1, "KEY=A,B"),
        ("population.size=1,000,10,000", 1, "a thousand"),
        ("seed=1,2", 2, "not both"),
        ("run.workers=1,2", 1, "--set"),
        ("server.cohort=5,8", 10**9, "the limit"),
    ],
)
def test_a_mistake_is_refused_before_any_run(grid, seeds, message):
    with pytest.raises(InputError, match=message):
        points(grid, seeds=seeds)


def test_an_unsound_combination_fails_alone():
    found = points("server.cohort=5,50", "population.size=10,100")
    assert [each.scenario is None for each in found] == [False, False, True, False]
    assert "more than population.size" in found[2].refusal


@pytest.mark.slow
def test_a_sweep_gives_the_results_of_single_runs_and_repeats_nothing(tmp_path, simulate, preloaded):
    folder = tmp_path / "sweep"
    outcomes = list(sweep(points("server.cohort=5,8", seeds=2), folder))
    assert [each.status for each in outcomes] == ["finished"] * 4
    summary = folder / "cohort=8,seed=2" / "summary.json"
    alone = simulate(TIMING, {"server.cohort": 8, "seed": 2}).summary
    assert json.loads(summary.read_text())["virtual_seconds"] == alone["virtual_seconds"]
    written = summary.stat().st_mtime_ns
    assert {each.remark for each in sweep(points("server.cohort=5,8", seeds=2), folder)} == {"from before"}
    with pytest.raises(InputError, match="size was 1000"):
        list(sweep(points("server.cohort=5,8", **{"population.size": 500}), folder))
    assert summary.stat().st_mtime_ns == written
    [longer] = sweep(points("server.cohort=8", seed=2, **{"stop.rounds": 5}), folder)
    assert (longer.remark, json.loads(summary.read_text())["rounds"]) == ("", 5)


@pytest.mark.slow
def test_comparing_a_sweep_again_keeps_the_order_of_its_grid(tmp_path, preloaded):
    (tmp_path / "mine.toml").write_text(tomli_w.dumps(TIMING))
    done = command("sweep", "mine.toml", "--grid", "server.cohort=8,20,5", "--out", "sweep", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert compare(tmp_path / "sweep").table["server.cohort"].tolist() == ["8", "20", "5"]


FRAGILE = """
import os

class Step:
    def __init__(self, fate):
        self.fate = fate

    def step(self, weights, delta):
        if self.fate == "dies":
            os._exit(1)
        if self.fate == "raises":
            raise KeyError("<b>oops</b>")
        return weights + delta
"""


@pytest.mark.slow
def test_a_sweep_survives_failing_runs_and_ends_in_a_table_and_a_page(tmp_path, preloaded):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    server = {"cohort": 5, "optimizer": {"kind": "fragile.py:Step", "fate": "works"}}
    (tmp_path / "mine.toml").write_text(tomli_w.dumps(DIGITS | {"server": server}))
    words = ("sweep", "mine.toml", "--set", "run.workers=1", "--grid")
    done = command(*words, "server.optimizer.fate=dies,raises,works", "--seeds", 1, cwd=tmp_path)
    assert done.returncode == 1 and "2 of 3 runs failed" in done.stderr and "Traceback" not in done.stderr
    assert "a worker process died" in done.stdout and "oops" in done.stdout
    folder = tmp_path / "runs" / "mine-sweep"
    assert pd.read_csv(folder / "comparison.csv").seeds.tolist() == [1]
    assert "&lt;b&gt;oops" in (folder / "comparison.html").read_text()
    os.utime(tmp_path / "fragile.py")
    again = command(*words, "server.optimizer.fate=works", cwd=tmp_path)
    assert again.returncode == 0 and "fragile.py has changed since" in again.stdout


def test_names_are_short_and_a_folder_of_the_first_release_keeps_its_own(tmp_path):
    [plain] = points("server.cohort=5", "training.schedule.kind=constant")
    assert plain.name == "cohort=5,schedule=constant,seed=1"
    long = points(
        'server.selector={kind="uniform", window="5 s"},{kind="uniform", window="50 s"}', "server.pace=1 s"
    )
    assert len({each.name for each in long}) == 2 and max(len(each.name) for each in long) < 60
    earlier = tmp_path / "server.cohort=5,training.schedule.kind=constant,seed=1"
    earlier.mkdir()
    assert plain.folder_in(tmp_path) == earlier
