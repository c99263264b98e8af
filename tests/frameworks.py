"""Runs one function of NumPy arrays in each framework, eager and traced."""

import ml_dtypes
import numpy as np

from tests import xla


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


class Numpy:
    name, traced = "numpy", False

    def array(self, x):
        """The framework's array with the bits of the NumPy array `x`."""
        return np.array(x)

    def numpy(self, x):
        assert isinstance(x, np.ndarray)
        return x

    def prepare(self, function):
        return function

    def run(self, function, *arrays):
        """`function`, which gives an array or a tuple of them, from NumPy to NumPy."""
        result = self.prepare(function)(*map(self.array, arrays))
        return tuple(map(self.numpy, result)) if isinstance(result, tuple) else self.numpy(result)


class Torch(Numpy):
    name = "torch"

    def array(self, x):
        import torch

        x = np.array(x, order="C")
        return torch.from_numpy(x.view(f"int{8 * x.itemsize}")).view(getattr(torch, x.dtype.name))

    def numpy(self, x):
        import torch

        integers = x.detach().view(getattr(torch, f"int{8 * x.element_size()}")).cpu().numpy()
        return integers.view(dtype_of(str(x.dtype).removeprefix("torch.")))


class CompiledTorch(Torch):
    traced = True

    def prepare(self, function):
        import torch

        torch.compiler.reset()
        return torch.compile(function, fullgraph=True)


class Jax(Numpy):
    name = "jax"

    def array(self, x):
        import jax.numpy as jnp

        return jnp.array(x)

    def numpy(self, x):
        import jax

        assert isinstance(x, jax.Array)
        return np.asarray(x)

    def run(self, function, *arrays):
        import jax

        wide = jax.config.jax_enable_x64
        jax.config.update("jax_enable_x64", wide or any(x.dtype == np.float64 for x in arrays))
        try:
            return super().run(function, *arrays)
        finally:
            jax.config.update("jax_enable_x64", wide)


class JittedJax(Jax):
    traced = True

    def prepare(self, function):
        return xla.jit_as_users_do(function)


FRAMEWORKS = {
    "numpy": Numpy(),
    "torch": Torch(),
    "torch-compiled": CompiledTorch(),
    "jax": Jax(),
    "jax-jitted": JittedJax(),
}
