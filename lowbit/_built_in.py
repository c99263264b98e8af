"""Tells `_dispatch` how to load the built-in backends, which are themselves built on it.

The imports are literal ones, which torch.compile can trace. Each names a whole package: a thread
that began with a module inside it could deadlock with one that began at its top.
"""

import functools
import sys

from lowbit import _dispatch
from lowbit.backend import Backend


def _import_torch() -> Backend:
    import lowbit.torch_backend as package

    return package._BACKEND


_imported_torch = functools.cache(_import_torch)


def _torch() -> Backend:
    # An import statement takes a tenth of a small call, but torch.compile warns of a cache.
    is_traced = sys.modules["torch"].compiler.is_dynamo_compiling()
    return _import_torch() if is_traced else _imported_torch()


def _jax() -> Backend:
    import lowbit.jax_backend as package

    return package._BACKEND


def _numpy() -> Backend:
    import lowbit.numpy_backend as package

    return package._BACKEND


_dispatch.BUILT_IN.update(torch=_torch, jax=_jax, numpy=_numpy)
