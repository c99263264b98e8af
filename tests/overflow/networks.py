"""Small torch networks whose gains are known."""

import torch
from torch import nn
from torch.nn.modules import module as hooks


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


def nothing_is_left(model):
    own = (each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    return not (
        any(own)
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_forward_hooks_always_called
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
    )
