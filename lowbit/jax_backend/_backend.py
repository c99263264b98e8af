"""The whole JAX backend: `Arrays`, and what is built on it."""

from lowbit.jax_backend._arrays import Arrays
from lowbit.jax_backend._layers import _training
from lowbit.jax_backend._overflow import _watcher
from lowbit.jax_backend._stable import _array


class JaxBackend(Arrays):
    _train = staticmethod(_training.train)
    _claims = staticmethod(_watcher.claims)
    _watcher = staticmethod(_watcher.watcher)
    _lift = staticmethod(_array.lift)
    _stabilized = staticmethod(lambda fn, _, /, *args, **kwargs: _array.call(fn, *args, **kwargs))
    _on_stensors = staticmethod(_array.operate)


JAX = JaxBackend()
