"""What a bug report needs to know about an installation."""

from __future__ import annotations

import platform
import sys

from lowbit import _native


def version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def show_config() -> None:
    """Prints the versions, the instruction set and the threads, without importing a framework.

    >>> show_config()  # doctest: +ELLIPSIS
    lowbit ...
    instruction set ...
    """
    threads = f"{_native.own_thread_count()} for NumPy"
    if hasattr(sys.modules.get("torch"), "get_num_threads"):
        threads += f", {sys.modules['torch'].get_num_threads()} for torch"
    rows = {
        "lowbit": version("lowbit"),
        "python": f"{platform.python_version()} on {platform.platform()}",
        **{name: version(name) for name in ("numpy", "ml_dtypes", "torch", "jax", "jaxlib")},
        "XLA binding": "built" if _native.core.xla_handlers() else "not built",
        "threads": threads,
        "instruction set": f"{_native.in_use()} (of {', '.join(_native.choices())})",
    }
    for name, value in rows.items():
        print(f"{name:<16} {value}")
