"""Most of the JAX tests' time goes to XLA's compiler, so they use the quicker of its two emitters.

The passes over HLO and LLVM's optimizer, which regroup and fuse arithmetic, are the same for both.
`XLA_FLAGS= pytest` runs every test on the default one.
"""

import importlib.metadata
import importlib.util
import os

_OPTION = "xla_cpu_use_fusion_emitters"
# XLA aborts on an option that it doesn't know, so other releases keep their defaults.
_HAS_OPTION = bool(importlib.util.find_spec("jaxlib")) and (
    importlib.metadata.version("jaxlib").startswith("0.10.")
)


def compile_quickly():
    if _HAS_OPTION:
        os.environ.setdefault("XLA_FLAGS", f"--{_OPTION}=false")


def jit_as_users_do(function):
    """`jax.jit` with the default emitter, for the tests that hold the arithmetic to an oracle."""
    import jax

    return jax.jit(function, compiler_options={_OPTION: True} if _HAS_OPTION else None)
