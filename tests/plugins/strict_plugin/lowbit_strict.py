"""A third party's backend, with only the required members, for a library with only the standard."""

import array_api_strict
import numpy as np

import lowbit


class StrictBackend(lowbit.Backend):
    name = "strict"
    xp = array_api_strict

    def owns(self, x):
        return type(x).__module__.startswith("array_api_strict")

    def bitcast(self, x, dtype):
        like = np.array(self.xp.empty(0, dtype=dtype))
        return self.xp.asarray(np.array(x).view(like.dtype))
