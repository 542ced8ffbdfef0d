"""Named methods, compared by any metric, from a sweep to a paper's table."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from support import DIGITS, TIMING

import fedsim
from fedsim.scenario.grid import grid_points, parse_methods

SCRIPT = """
import fedsim, torch

def model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))

def doubled(outputs, labels):
    return 2 * torch.nn.functional.cross_entropy(outputs, labels)

keys = {"stop.rounds": 2, "run.workers": 1, "run.broker": "memory", "server.cohort": 3}
keys["server.min_updates"] = 1
methods = {"Faster": {"training.learning_rate": 0.4}, "Doubled": {"loss": doubled}, "Plain": {}}
print(fedsim.sweep("digits", keys, methods=methods, model=model, metric="loss"))
"""


def errors(outputs, labels):
    return {"error": (outputs.argmax(1) != labels).float().mean()}


@pytest.fixture
def methods(simulate):
    keys = {"stop.rounds": 3, "server.cohort": 3}
    return {
        name: [
            simulate(DIGITS, keys | {"training.learning_rate": rate, "seed": seed}, metrics=errors)
            for seed in range(3)
        ]
        for name, rate in (("slow & 100%", 0.1), ("_fast", 0.3))
    }


def test_any_metric_with_its_spread_in_the_table_the_bands_and_latex(methods, cli, tmp_path):
    curves = np.array([run.metrics.query("metric == 'error'").value for run in methods["_fast"]])
    for spread, half in (
        ("std", curves.std(0, ddof=1)),
        ("interval", stats.sem(curves) * stats.t.ppf(0.975, 2)),
    ):
        comparison = fedsim.compare(methods, metric="error", spread=spread)
        row = comparison.table.iloc[1]
        assert (comparison.keys, row.method, row.reached) == (["method"], "_fast", 3)
        assert (row.error, row[f"error_{spread}"]) == pytest.approx((curves[:, -1].mean(), half[-1]))
        assert row.rounds == pytest.approx(np.mean((curves <= comparison.target).argmax(1) + 1))
        axes = comparison.plot("rounds").axes[0]
        assert [text.get_text() for text in axes.get_legend().texts] == list(methods)
        band = axes.collections[1].get_paths()[0].vertices
        assert [band[band[:, 0] == x, 1].max() for x in (1, 2, 3)] == pytest.approx(curves.mean(0) + half)
    latex = comparison.latex()
    assert r"slow \& 100\% & " in latex and f"${row.error:.3f} \\pm {half[-1]:.3f}$ \\\\" in latex
    named = [f"{name}={run.folder}" for name, runs in methods.items() for run in runs]
    assert cli("compare", *named, "--metric", "error", "--latex", tmp_path / "table.tex")[0] == 0
    assert (tmp_path / "table.tex").read_text() == latex
    for options, words in (
        ({"metric": "eror"}, "did you mean 'error'"),
        ({"spread": "sd"}, "interval or std"),
    ):
        with pytest.raises(fedsim.InputError, match=words):
            fedsim.compare(methods, **options)


def test_each_method_meets_each_value_and_seed():
    methods = parse_methods(["Plain", "Small: server.cohort=5, training.epochs=2"])
    points = grid_points(TIMING, {"server.cohort": 9}, {"training.batch_size": [4, 8]}, 2, methods)
    found = [(each.scenario.run.method, each.scenario.server.cohort) for each in points]
    assert found == [("Plain", 9), ("Plain", 9), ("Small", 5), ("Small", 5)] * 2
    assert len({each.name for each in points}) == 8
    with pytest.raises(fedsim.InputError, match="which the grid varies"):
        grid_points(TIMING, {}, {"server.cohort": [4, 8]}, 1, methods)


@pytest.mark.slow
def test_a_plain_script_sweeps_over_its_own_objects(tmp_path, preloaded):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    table = fedsim.compare(tmp_path / "runs" / "digits-sweep-1").table
    assert list(table.method) == ["Faster", "Doubled", "Plain"]
    # Twice the loss takes the steps of twice the rate.
    assert table.loss[1] == pytest.approx(2 * table.loss[0], rel=1e-4) and table.loss[2] != table.loss[0]
