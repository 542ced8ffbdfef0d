"""Finds the reader for a scenario's dataset. Each is imported only when it is needed.

A pool does not depend on the scenario's seed, so runs with different seeds have the same test set.
"""

from fedsim.errors import InputError
from fedsim.learning.data.downloads import fetch
from fedsim.learning.data.pool import Pool
from fedsim.learning.data.readers.images import load_digits, load_idx
from fedsim.learning.data.validation import with_validation
from fedsim.learning.objects import Objects, call_users
from fedsim.scenario.learning import dataset as kinds
from fedsim.scenario.learning.vertical import Vertical
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Plugin


def _load_own(choice: kinds.Passed | Plugin, test_share: float, objects: Objects) -> Pool:
    from fedsim.learning.data.own_data import own_pool
    from fedsim.learning.models.builtin import seeded

    with seeded(0, "own data"):  # random transforms and splits are the same in every run
        found, options = objects.find("dataset", choice)
        if callable(found):
            found = call_users("task.dataset: cannot build it", found, **options)
        return own_pool(found, test_share)


def load_pool(
    choice: kinds.Dataset, test_share: float = 0.2, objects: Objects | None = None, devices: int = 5
) -> Pool:
    match choice:
        case kinds.Digits():
            return load_digits()
        case kinds.NamedImages():
            return load_idx(fetch(choice.kind))
        case kinds.Idx():
            return load_idx(choice.path)
        case kinds.Leaf():
            from fedsim.learning.data.readers.arrays import load_leaf

            return load_leaf(choice, test_share)
        case kinds.Shakespeare():
            from fedsim.learning.data.readers.words import read_speeches, text_pool

            return text_pool(
                *read_speeches(choice.path or fetch(choice.kind), choice.encoding), choice, test_share
            )
        case kinds.Text():
            from fedsim.learning.data.readers.words import read_messages, text_pool

            return text_pool(*read_messages(choice.path, choice), choice, test_share)
        case kinds.Fsdd() | kinds.Voices():
            from fedsim.learning.data.readers.voices import load_voices

            return load_voices(choice.path or fetch(choice.kind), choice.kind == "fsdd", test_share)
        case kinds.Wisdm():
            from fedsim.learning.data.readers.wisdm import load_wisdm

            return load_wisdm(choice.path or fetch(choice.kind), choice, test_share)
        case kinds.Tabular() | kinds.Folders():
            from fedsim.learning.data.readers.user_files import load_files

            return load_files(choice, test_share)
        case kinds.Silos():
            from fedsim.learning.data.readers.silos import load_silos

            return load_silos(choice, devices, test_share)
        case Vertical():
            raise InputError("a vertical scenario has no pool of examples: `fedsim run` compares its parties")
    return _load_own(choice, test_share, objects or Objects())


def load_data(scenario: Scenario, objects: Objects | None = None) -> Pool:
    table = scenario.task
    if table.dataset is None or scenario.timing_only:
        raise InputError("this scenario is for timing only: it has no data and no model")
    pool = load_pool(table.dataset, table.test_share, objects, scenario.population.size)
    return pool if table.validation_share is None else with_validation(pool, table.validation_share)
