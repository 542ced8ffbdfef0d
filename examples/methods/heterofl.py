"""HeteroFL (Diao et al. 2021): weaker devices train a narrower corner of the model."""

from torch import nn

import fedsim

KEYS = {"task.widths": {"low-wifi": 0.25, "low-cellular": 0.25, "middle-wifi": 0.5, "middle-cellular": 0.5}}


class Model(nn.Module):
    def __init__(self, width=1.0):
        super().__init__()
        self.width = width
        self.hidden = nn.Linear(64, round(128 * width))
        self.output = nn.Linear(round(128 * width), 10)

    def forward(self, inputs):
        # The paper's scaler makes up for the units that a narrow model lacks.
        return self.output((self.hidden(inputs.flatten(1)) / self.width).relu())


if __name__ == "__main__":
    print(fedsim.run("digits", KEYS, model=Model).answer)
