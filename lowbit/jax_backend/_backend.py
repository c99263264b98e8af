"""The whole JAX backend: `Arrays`, and what is built on it."""

from lowbit.jax_backend._arrays import Arrays
from lowbit.jax_backend._layers import _training
from lowbit.jax_backend._overflow import _drifter, _watcher
from lowbit.jax_backend._stable import _array, _calls, _context


class JaxBackend(Arrays):
    _train = staticmethod(_training.train)
    _claims = staticmethod(_watcher.claims)
    _watcher = staticmethod(_watcher.watcher)
    _drifter = staticmethod(_drifter.drifter)
    _lift = staticmethod(_array.lift)
    _stabilized = staticmethod(_calls.stabilized)
    _is_unlimited = staticmethod(_context.is_unlimited)
    _register_rule = staticmethod(_calls.register_rule)
    _on_stensors = staticmethod(_array.operate)


JAX = JaxBackend()
