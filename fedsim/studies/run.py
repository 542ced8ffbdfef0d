"""Runs one scenario into a run folder: `fedsim.run`, and the way that the commands share with it.

The folder is held from before the inputs are read until the report is written.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsim.learning.objects import Objects, with_client
from fedsim.results.callbacks import Callback
from fedsim.results.folder import hold_run_folder
from fedsim.results.inputs import scenario_to_run
from fedsim.results.saved_run import Run
from fedsim.runtime.execute import execute
from fedsim.runtime.setup import set_up
from fedsim.scenario.load import ScenarioSource, load_scenario
from fedsim.scenario.scenario import Scenario
from fedsim.studies.report import write_report


def run_in_folder(
    scenario: Scenario,
    out: str | Path | None,
    resume: bool,
    source: object = None,
    callbacks: Sequence[Callback] = (),
    objects: Objects | None = None,
) -> Run:
    """Without `out`, the folder is named after `source`."""
    with hold_run_folder(out, source, resume) as folder:
        setup = set_up(scenario_to_run(folder, scenario), objects=objects)
        return execute(setup, folder, resume, callbacks, write_report)


def run(
    scenario: ScenarioSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: Any = None,
    data: Any = None,
    loss: Any = None,
    metrics: Any = None,
    client: Any = None,
    out: str | Path | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Simulate a scenario, write its run folder, and return that folder opened for reading.

    `model`, `data`, `loss` and `metrics` each replace what the scenario's `task` table says.

    Args:
        scenario: A TOML file, the name of a built-in scenario, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"stop.rounds": 5}`. A plug-in may be an object.
        model: A torch module, which is copied, or a function that makes one.
        data: A `fedsim.Data`, or just its `train`.
        loss: A function of outputs and labels that returns the batch's mean loss as a tensor.
        metrics: A function of the test set's outputs and labels that returns a number, or numbers by name.
        client: Local training of your own: a `fedsim.Client`, or `fedsim.flower(client_fn)`.
        out: The run folder. By default it is a new folder under `runs/`.
        resume: Continue the run in `out` from its last checkpoint. Pass the same objects as before.
        callbacks: Objects that are told of the start, of each round and of the end.

    Returns:
        The run. One that starved or diverged is returned too, and `summary["status"]` says so.

    Raises:
        InputError: The scenario, a file that it names, or your own code is at fault.
        FedsimError: Something else failed, such as the broker or the disk.
        KeyboardInterrupt: The run was interrupted. Its results so far have been written.
    """
    objects = Objects(model, data, loss, metrics)
    loaded = load_scenario(
        scenario,
        with_client({**(overrides or {}), **objects.overrides()}, client, data),
        stored=resume,
    )
    result = run_in_folder(loaded, out, resume, scenario, callbacks, objects)
    if result.summary["status"] == "interrupted":
        raise KeyboardInterrupt(f"the results so far are in {result.folder}")
    return result
