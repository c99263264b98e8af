"""Fake CUDA tensors, which show on a CPU what torch and lowbit would do on a GPU."""

import contextlib

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Calls(TorchDispatchMode):
    """Lists each operator that is called, with its arguments and results."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        if func.namespace != "prim":
            self.found.append((func, args, kwargs or {}, results))
        return results

    def of(self, name):
        """The arguments and keywords of each call of one."""
        return [call[1:3] for call in self.found if call[0].overloadpacket.__name__ == name]

    def on_the_host(self):
        """Those that read or make a tensor in the CPU's memory."""
        return [
            str(func)
            for func, *tensors in self.found
            if any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves(tensors))
        ]


@contextlib.contextmanager
def fake_calls():
    with FakeTensorMode(), Calls() as calls:
        yield calls


def cuda(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda:0")
