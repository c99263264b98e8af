"""Finds the backend of an array: a built-in one, or a plugin."""

from __future__ import annotations

import sys
import threading
import warnings
from typing import Callable

import numpy as np

from lowbit._arguments import kind_of
from lowbit.backend import Backend

ENTRY_POINT_GROUP = "lowbit.backends"
BUILT_IN: dict[str, Callable[[], Backend]] = {}
"""What loads each built-in backend. `_built_in` fills it."""

_plugins: dict[str, Backend] = {}
_entry_points_loaded = False
_loading = threading.RLock()


def backend_of(x: object) -> Backend:
    """The backend that owns the array `x`.

    >>> import numpy as np
    >>> backend_of(np.ones(3)).name
    'numpy'
    """
    return find_backend("x", x)


def find_backend(argument: str, x: object) -> Backend:
    # A framework that isn't imported yet, or not whole, has made no arrays.
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return BUILT_IN["torch"]()
    if isinstance(x, getattr(sys.modules.get("jax"), "Array", ())):
        return BUILT_IN["jax"]()
    if type(x) is not np.ndarray:  # A plugin may claim a subclass.
        plugin = _plugin_of(x)
        if plugin is not None:
            return plugin
    if isinstance(x, (np.ndarray, np.generic)):
        return BUILT_IN["numpy"]()
    if hasattr(x, "to_array"):
        raise TypeError(f"{argument} must be a plain array, got {kind_of(x)}: pass its .to_array()")
    raise TypeError(
        f"{argument} must be an array of one of the known backends "
        f"({', '.join([*BUILT_IN, *_plugins])}), got {kind_of(x)}: convert it, or add a backend "
        "with lowbit.register_backend"
    )


def frameworks() -> list[Backend]:
    """The backends of those of torch and JAX that the program has imported."""
    return [BUILT_IN[name]() for name in ("torch", "jax") if sys.modules.get(name) is not None]


def register_backend(backend: Backend | type[Backend]) -> None:
    """Makes every lowbit function take the arrays of `backend`, an instance or a class.

    It replaces a plugin of the same name. An installed package needs no such call if it names its
    backend in the entry point group ``lowbit.backends``.

    >>> import numpy as np
    >>> class Tagged(np.ndarray): ...
    >>> class TaggedBackend(Backend):
    ...     name = "tagged"
    ...     xp = np
    ...     def owns(self, x): return isinstance(x, Tagged)
    ...     def bitcast(self, x, dtype): return x.view(dtype)
    >>> register_backend(TaggedBackend)
    >>> backend_of(np.ones(3).view(Tagged)).name
    'tagged'
    """
    instance = _checked(backend)
    _plugins[instance.name] = instance


def plugins() -> dict[str, Backend]:
    """The plugins by name. The first call imports the installed ones."""
    global _entry_points_loaded
    with _loading:
        if not _entry_points_loaded:
            _entry_points_loaded = True
            _load_entry_points()
        return dict(_plugins)


def _checked(backend: object) -> Backend:
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be a lowbit.Backend or a subclass, got {kind_of(backend)}")
    if not isinstance(backend.name, str) or backend.name in ("", *BUILT_IN):
        raise ValueError(
            f"backend.name must be a string other than {', '.join(BUILT_IN)}, got {backend.name!r}"
        )
    return backend


def _load_entry_points() -> None:
    from importlib import metadata

    if sys.version_info >= (3, 10):
        found = metadata.entry_points(group=ENTRY_POINT_GROUP)
    else:
        found = set(metadata.entry_points().get(ENTRY_POINT_GROUP, ()))
    failures = {}
    for entry_point in found:
        try:
            backend = _checked(entry_point.load())
        except (Exception, SystemExit) as error:
            failures[f"{entry_point.name} = {entry_point.value}"] = error
        else:
            _plugins.setdefault(backend.name, backend)
    for name, failure in failures.items():  # Last, since a warning may be set to raise.
        _warn_broken(name, failure)


def _plugin_of(x: object) -> Backend | None:
    for name, plugin in plugins().items():
        try:
            if plugin.owns(x):
                return plugin
        except Exception as error:
            _plugins.pop(name, None)
            _warn_broken(name, error)
    return None


def _warn_broken(name: str, error: BaseException) -> None:
    warnings.warn(
        f"lowbit is going on without the broken backend plugin '{name}' "
        f"({type(error).__name__}: {error}): upgrade or uninstall it",
        RuntimeWarning,
        stacklevel=2,
    )
