"""Small torch networks whose gains are known."""

import torch
from torch import nn


def half(*values, **options):
    return torch.tensor(values, dtype=torch.float16, **options)


def linear(gain, width=2):
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = torch.eye(width) * gain
    return layer


class Net(nn.Module):
    def __init__(self, gain=300):
        super().__init__()
        self.body = nn.Sequential(linear(gain), nn.ReLU(inplace=True), linear(gain))

    def forward(self, x):
        return self.body(x)

    def generate(self, x):
        return self.body(x)
