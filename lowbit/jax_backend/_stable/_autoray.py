"""Where autoray, and so quimb and cotengra, find their functions for JAX's STensor.

``do("linalg.svd", s)`` looks for `linalg.svd` here, and gets what it would use for a JAX array,
stabilized.
"""

from __future__ import annotations

import functools
from typing import Any

from lowbit.jax_backend._stable._array import STensor
from lowbit.jax_backend._stable._calls import call
from lowbit.stable._contractions import autoray

_NAMESPACES = {"fft", "linalg", "random", "scipy", "scipy.linalg", "scipy.special"}


class _Namespace:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        name = self._prefix + name
        if name in _NAMESPACES:
            return _Namespace(f"{name}.")
        library: Any = autoray()
        try:
            found = library.get_lib_fn("jax", name)
        except ImportError as error:  # Other tools ask every module for names of their own.
            raise AttributeError(name) from error
        # A random draw changes a global key, which must not be traced.
        is_pure = callable(found) and not isinstance(found, type) and not name.startswith("random.")
        return functools.partial(call, found) if is_pure else found


__getattr__ = _Namespace("").__getattr__


def register() -> None:
    if (library := autoray()) is not None:
        library.register_backend(STensor, __name__)  # It imports a backend by its name.
        library.autoray.multi_class_priorities[__name__] = 1  # Above the JAX arrays beside it.
