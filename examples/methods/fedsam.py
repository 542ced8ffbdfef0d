"""FedSAM (Qu et al. 2022): each step takes its gradient a little way uphill, which finds flat minima."""

import torch

import fedsim


class FedSam(fedsim.Client):
    radius = 0.05

    def train(self, model, batches, device):
        optimizer = device.optimizer(model)
        parameters = list(model.parameters())
        for batch in batches:
            gradients = torch.autograd.grad(device.loss(model, batch), parameters)
            length = torch.cat([each.flatten() for each in gradients]).norm() + 1e-12
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.data += self.radius / length * gradient
            optimizer.zero_grad()
            device.loss(model, batch).backward()
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.data -= self.radius / length * gradient
            optimizer.step()


if __name__ == "__main__":
    print(fedsim.run("digits", client=FedSam()).answer)
