"""MOON (Li et al. 2021): pulls representations towards the global model's, and away from the last local."""

import copy

import torch
from torch.nn.functional import cosine_similarity, cross_entropy

import fedsim


class Moon(fedsim.Client):
    mu = 1.0
    temperature = 0.5

    def train(self, model, batches, device):
        """The model is a Sequential, whose last layer takes the representation."""
        previous = copy.deepcopy(device.global_model)
        previous.load_state_dict(device.memory.get("weights", model.state_dict()))
        optimizer = device.optimizer(model)
        for inputs, labels in batches:
            own = model[:-1](inputs)
            others = [cosine_similarity(own, each[:-1](inputs)) for each in (device.global_model, previous)]
            contrast = cross_entropy(torch.stack(others, 1) / self.temperature, torch.zeros_like(labels))
            loss = cross_entropy(model[-1](own), labels)
            optimizer.zero_grad()
            (loss + self.mu * contrast).backward()
            optimizer.step()
        device.memory["weights"] = model.state_dict()
        return {"loss": loss.item(), "contrast": contrast.item()}


if __name__ == "__main__":
    run = fedsim.run("digits", {"population.size": 200, "population.availability": "always"}, client=Moon())
    print(run.answer)
