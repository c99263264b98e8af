"""A third party's backend for the first release, with every optional member. Never change it."""

import array_api_strict
import numpy as np

import lowbit


class Generator:
    """The library's own kind of key."""

    def __init__(self, seed):
        self.seed = seed


class FullBackend(lowbit.Backend):
    name = "full"
    xp = array_api_strict

    def __init__(self):
        self.asked = set()

    def owns(self, x):
        return type(x).__module__.startswith("array_api_strict")

    def bitcast(self, x, dtype):
        like = np.array(self.xp.empty(0, dtype=dtype))
        return self.xp.asarray(np.array(x).view(like.dtype))

    @property
    def mutable(self):
        self.asked.add("mutable")
        return False

    def dtype(self, name):
        self.asked.add("dtype")
        return self.xp.__array_namespace_info__().dtypes().get(name)

    def dtype_name(self, x):
        self.asked.add("dtype_name")
        return super().dtype_name(x)

    def device(self, x):
        self.asked.add("device")
        return x.device

    def is_concrete(self, x):
        self.asked.add("is_concrete")
        return True

    def key(self, key):
        self.asked.add("key")
        return super().key(key.seed if isinstance(key, Generator) else key)

    def straight_through(self, function, x):
        self.asked.add("straight_through")
        return function(x)
