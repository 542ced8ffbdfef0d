"""FedPer (Arivazhagan et al. 2019): devices share the body of a model, and each keeps a head of its own."""

from collections import OrderedDict

from torch import nn

import fedsim

KEYS = {"task.local": ["head.*"]}


def model():
    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(64, 10)))


if __name__ == "__main__":
    few_devices = {"population.size": 100, "population.availability": "always"}  # so that they come back
    print(fedsim.run("digits", KEYS | few_devices, model=model).answer)
