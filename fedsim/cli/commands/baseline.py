"""`fedsim baseline`: trains a scenario's model centrally, and scores it as a run would. It writes no file."""

from typing import Annotated

import typer

from fedsim.cli.options import ScenarioArgument, SetOption, read_scenario
from fedsim.text import printable


def _format(scores: dict[str, float]) -> str:
    return ", ".join(f"{printable(name)} {value:.4g}" for name, value in scores.items())


def command(
    scenario: ScenarioArgument,
    assignments: SetOption = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over all the training data.")] = 10,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples in one step.")] = 32,
    learning_rate: Annotated[float, typer.Option(min=0, max=100, help="Adam's, at the start.")] = 0.005,
) -> None:
    """Train a scenario's model centrally, on all of its training data, and score it on the same test set."""

    loaded = read_scenario(scenario, assignments)

    from fedsim.learning.evaluation.central import train_centrally
    from fedsim.learning.evaluation.scoring import headline
    from fedsim.learning.task import SiloTask, build_task
    from fedsim.world.population.population import Population

    task = build_task(loaded, Population(loaded))
    history = []
    for scores in train_centrally(task, loaded.seed, epochs, batch_size, learning_rate):
        history.append(scores)
        print(f"Epoch {len(history)}: {_format(scores)}", flush=True)
    metric = headline(history[-1])
    best = (max if metric.endswith("accuracy") else min)(history, key=lambda scores: scores[metric])
    print(f"Central, at its best epoch ({history.index(best) + 1}): {_format(best)}")
    if guess := task.kind.constant_scores(task.pool.labels, task.test_labels):
        print(f"Always the same guess: {_format(guess)}")
    if isinstance(task, SiloTask):
        for name, scores in task.alone.items():
            print(f"{printable(name)} alone, on its own test examples: {_format(scores)}")
