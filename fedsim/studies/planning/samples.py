"""Makes a plan's forecasts side by side, and keeps each in the plan's folder under a hash of its inputs."""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable
from concurrent.futures import as_completed
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.results.folder import write_json
from fedsim.runtime.learning.timing_only import TimingOnly
from fedsim.scenario.load import load_scenario, scenario_values
from fedsim.scenario.scenario import Scenario
from fedsim.studies.forecast import forecast
from fedsim.studies.processes import start_workers
from fedsim.studies.sweep import named_files

_NEARLY = 0.99
"""A forecast that was extended may be a round short."""


@dataclass(frozen=True)
class Sample:
    scenario: Scenario
    profile: dict[str, Any]
    sizes: TimingOnly | None

    def fingerprint(self) -> str:
        values = scenario_values(self.scenario)
        del values["run"], values["population"]["profile"]
        inputs = [values, self.profile]
        changed = [file.stat().st_mtime_ns for file in named_files(inputs)]
        model = self.sizes and (self.sizes.layout.size, self.sizes.flops_per_example)
        text = json.dumps([inputs, changed, model, metadata.version("fedsim-mqtt")], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def forecast(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "profile.toml")
            path.write_text(tomli_w.dumps(self.profile), encoding="utf-8")
            try:
                return forecast(load_scenario(self.scenario, {"population.profile": str(path)}), self.sizes)
            except InputError as error:  # such as a fleet in which no device has the memory
                return {"status": "impossible", "starved_because": str(error)}

    def judged(self, figures: dict[str, Any]) -> dict[str, Any]:
        """A run that ends before its stop.rounds is not finished, or doing less would seem fast and cheap."""
        stop = self.scenario.stop
        if figures["status"] != "finished" or figures["rounds"] >= _NEARLY * (stop.rounds or 0):
            return figures
        is_late = figures["virtual_seconds"] * SECOND >= _NEARLY * (stop.virtual_time or math.inf)
        key = "stop.virtual_time" if is_late else "privacy.epsilon"
        reason = f"{key} ends the run after {figures['rounds']:,} of its {stop.rounds:,} rounds"
        return figures | {"status": "cut short", "starved_because": reason}


def _kept(path: Path) -> dict[str, Any] | None:
    try:
        figures = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return figures if isinstance(figures, dict) and "status" in figures else None


def forecast_all(
    samples: list[Sample], folder: Path, progress: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    """`progress` is told how many are done, and of how many."""
    from fedsim.runtime.sim.engine.engine import load_kernels

    paths = [folder / f"{sample.fingerprint()}.json" for sample in samples]
    known = {path: figures for path in paths if (figures := _kept(path))}
    waiting = {path: sample for path, sample in zip(paths, samples, strict=True) if path not in known}
    total = len(known) + len(waiting)
    if waiting:
        folder.mkdir(exist_ok=True)
        load_kernels()  # or else each process would compile them
        progress(len(known), total)
        with start_workers(samples[0].scenario.run, len(waiting)) as workers:
            futures = {
                workers.threads.submit(workers.call, each.forecast): path for path, each in waiting.items()
            }
            for future in as_completed(futures):
                known[futures[future]] = future.result()
                write_json(futures[future], future.result())
                progress(len(known), total)
    return [sample.judged(known[path]) for path, sample in zip(paths, samples, strict=True)]
