"""The whole torch backend: `Tensors`, and what is built on it."""

from lowbit.torch_backend._layers import _training
from lowbit.torch_backend._overflow import _api
from lowbit.torch_backend._stable import _conversions, _operators, _stabilize
from lowbit.torch_backend._tensors import Tensors


class TorchBackend(Tensors):
    _train = staticmethod(_training.train)
    _claims = staticmethod(_api.claims)
    _watcher = staticmethod(_api.watcher)
    _drifter = staticmethod(_api.drifter)
    _lift = staticmethod(_conversions.lift)
    _stabilized = staticmethod(_stabilize.call)
    _register_rule = staticmethod(_operators.register_rule)
    _on_stensors = staticmethod(_conversions.on_stensors)


TORCH = TorchBackend()
