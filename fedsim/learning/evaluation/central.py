"""What a federated run is measured against: the same model, trained on all the data in one place.

It starts from the task's initial weights and is scored by the task, so that the two can be compared.
"""

from collections.abc import Iterator

import numpy as np
import torch

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.learning.models.builtin import seeded
from fedsim.learning.models.weights import local_tensors, read_weights, working_copy
from fedsim.learning.task import Task
from fedsim.learning.training.trainer import explained


def train_centrally(
    task: Task, seed: int, epochs: int, batch_size: int, learning_rate: float
) -> Iterator[dict[str, float]]:
    """Adam with a cosine schedule. Gives the test scores after each epoch."""
    if local_tensors(task.module):  # they are not among the weights that the task scores
        raise InputError(
            "task.local: central training has no devices to keep tensors on; set task.local = []"
        )
    module = working_copy(task.module).train()
    pool = task.pool
    optimizer = torch.optim.Adam([each for each in module.parameters() if each.requires_grad], learning_rate)
    inputs = pool.keys if task.feed.reason and pool.keys is not None else pool.inputs
    steps = max(1, len(pool.labels) // batch_size)  # no short last batch, which BatchNorm cannot take
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    for epoch in range(epochs):
        order = Draws(seed, "central batches").generator(epoch).permutation(len(pool.labels))
        with seeded(seed, f"central epoch {epoch}"), explained():
            for step, rows in enumerate(np.array_split(order, steps)):
                draw = Draws(seed, "central augmentation").integer(epoch, step)
                [batch] = task.feed.batches(inputs[rows], pool.labels[rows], [np.arange(len(rows))], draw)
                optimizer.zero_grad()
                task.feed.forward(module, batch, task.loss)[1].backward()
                optimizer.step()
                schedule.step()
        yield task.score_on(read_weights(module, task.layout), task.test_inputs, task.test_labels)
