"""Flax NNX modules that hold a packed weight where they had a parameter.

`pack(layer, "kernel", ...)` puts a `PackedVariable` in the kernel's place, and makes the layer a
`QuantizedLinear`. It stays the same object. Its state then has ``kernel.transposed.codes`` and so
on: plain arrays, under names that `Checkpoint` reads. They are "transposed" because a kernel is
[in, out], and is packed as [out, in].
"""

from __future__ import annotations

import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from lowbit._arguments import kind_of
from lowbit.jax_backend import _shards
from lowbit.jax_backend._layers._choice import is_general, matrix_shape
from lowbit.jax_backend._layers._use_recipe import end_recipe
from lowbit.layers._api import packed_product
from lowbit.quantization import QTensor, Scheme
from lowbit.quantization._qtensor import PART_NAMES, assemble, parse_header
from lowbit.quantization._transposing import transposed


class Packed(nnx.Variable):  # type: ignore[type-arg]
    """Codes or scales. It is no `nnx.Param`, so `nnx.grad` and optimizers pass over it."""


class _Parts(nnx.Module):
    def _keep(self, q: QTensor[Array]) -> None:
        self._text = q._header()
        for name, part in zip(PART_NAMES, q._parts):
            # Each of a stack of layers gets a copy of a single or global scale.
            is_single = part.ndim == 0
            setattr(self, name, Packed(jnp.broadcast_to(part, q.shape[:-2]) if is_single else part))
        # For files. Like the other parts, it has the first axes that a scan runs over.
        text = np.frombuffer(self._text.encode(), np.uint8)
        self.header = Packed(jnp.broadcast_to(text, (*q.shape[:-2], len(text))))

    def _stored(self) -> QTensor[Array]:
        scheme, dtype, padding = parse_header(self._text)
        parts = [getattr(self, name).get_value() for name in PART_NAMES[: 2 + scheme.global_scale]]
        return assemble(parts, scheme, dtype, padding)

    def _rehearse_in(self, dtype: str) -> None:
        """For the copy that `fits=` and `drift` trace, which is never saved."""
        self._text = self._stored()._in_dtype(dtype)._header()


class PackedVariable(_Parts):
    """Reads as the parameter that it replaces, by dequantizing, and refuses writes.

    The last two axes are split into those of `features`, if it has any, as for attention's heads.
    """

    def __init__(
        self, q: QTensor[Array], is_transposed: bool, features: tuple[int, ...] = ()
    ) -> None:
        self.is_transposed, self.features = is_transposed, features
        if is_transposed:
            self.transposed = nnx.data(_Parts())
        (self.transposed if is_transposed else self)._keep(q)

    @property
    def stored(self) -> QTensor[Array]:
        return (self.transposed if self.is_transposed else self)._stored()

    @property
    def shape(self) -> tuple[int, ...]:
        *first, rows, columns = self.stored.shape
        matrix = (columns, rows) if self.is_transposed else (rows, columns)
        return (*first, *(self.features or matrix))

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.stored._dtype)

    def get_value(self) -> Array:
        values = self.stored.dequantize()
        return (values.mT if self.is_transposed else values).reshape(self.shape)

    # By these two, `detect_overflow` and `tensor_stats` know to read its values, and not its codes.
    dequantize = get_value

    @property
    def scheme(self) -> Scheme:
        return self.stored.scheme

    def set_value(self, _: object) -> NoReturn:
        _refuse_write()

    value = raw_value = property(get_value, set_value)

    def __getitem__(self, index: Any) -> Array:
        return self.get_value()[index]

    def __setitem__(self, index: object, _: object) -> NoReturn:
        _refuse_write()

    def __jax_array__(self) -> Array:
        return self.get_value()


class _HasPackedKernel(nnx.Module):
    kernel: Any
    bias: Any

    @property
    def weight(self) -> QTensor[Array]:
        """[out, in]. It is a copy if a checkpoint had it the other way round."""
        return self.kernel.stored if self.kernel.is_transposed else transposed(self.kernel.stored)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            q = _as_weight(value)
            if q.shape != self.weight.shape:
                raise ValueError(f"weight must have the shape {self.weight.shape}, got {q.shape}")
            name, value = "kernel", PackedVariable(q, True, self.kernel.features)
        elif name == "kernel" and not isinstance(value, PackedVariable):
            _refuse_write()
        super().__setattr__(name, value)

    def _product(self: Any, inputs: Array) -> Array:
        """`inputs` are [..., in]. A layer that Flax built keeps its rules for dtypes."""
        q, bias = self.kernel.stored, None if self.bias is None else self.bias[...].reshape(-1)
        if self.promote_dtype is not None:
            like = jnp.zeros((), q.dtype)
            inputs, _, bias = self.promote_dtype((inputs, like, bias), dtype=self.dtype)
        if (wanted := getattr(self, "preferred_element_type", None)) is not None:
            inputs = inputs.astype(wanted)
        return packed_product(jnp.asarray(inputs), q, bias, not self.kernel.is_transposed)


class QuantizedLinear(_HasPackedKernel, nnx.Linear):
    """A linear layer whose weight stays packed. Gradients go to its input and its bias.

    Args:
        weight: A QTensor of shape [out, in], as in torch. `weight` gives it back.
        bias: An array of shape [out], which becomes an `nnx.Param`.

    >>> import lowbit
    >>> layer = QuantizedLinear(lowbit.quantize(jnp.ones((2, 64)), "mxfp4"), jnp.ones(2))
    >>> layer(jnp.ones(64)).tolist(), layer.weight
    ([65.0, 65.0], QTensor(mxfp4, shape=(2, 64), dtype=float32, nbytes=68))
    """

    __module__ = "lowbit.jax_backend"  # Pickles name it.
    promote_dtype: Any

    def __init__(self, weight: QTensor[Array], bias: Array | None = None) -> None:
        weight = _as_weight(weight)
        if weight.ndim != 2:
            raise ValueError(f"weight must have the shape [out, in], got {weight.shape}")
        self.out_features, self.in_features = weight.shape
        self.kernel = PackedVariable(weight, is_transposed=True)
        self.bias = nnx.data(None if bias is None else _as_bias(bias, self.out_features))
        self.use_bias, self.dot_general = bias is not None, jax.lax.dot_general
        # As with `linear`, the result has the dtype of the input.
        self.dtype, self.param_dtype, self.promote_dtype = None, weight.dtype, None

    def __call__(self, inputs: Array, out_sharding: object = None) -> Array:
        if self.dot_general is not jax.lax.dot_general:
            return super().__call__(inputs, out_sharding=out_sharding)
        return _placed(self._product(inputs), out_sharding)

    @classmethod
    def _blank(cls, own: type, packed: type) -> object:
        return object.__new__(_joined(own, packed))


__test__ = {"QuantizedLinear": QuantizedLinear}  # doctest passes over a class of another module.


class _PackedGeneral(_HasPackedKernel, nnx.LinearGeneral):
    """Joins the axes of the inputs that are summed, and splits the one of the outputs."""

    def __call__(self, inputs: Array, out_sharding: object = None) -> Array:
        if self.dot_general is not None or self.dot_general_cls is not None:
            return super().__call__(inputs, out_sharding=out_sharding)
        summed = sorted(axis % inputs.ndim for axis in self.axis)  # Flax takes them in this order.
        x = jnp.moveaxis(inputs, summed, range(-len(summed), 0))
        tokens, features = x.shape[: -len(summed)], x.shape[-len(summed) :]
        if features != self.in_features:
            raise ValueError(
                f"inputs must have the sizes {self.in_features} along the axes {self.axis}, got "
                f"the shape {inputs.shape}"
            )
        result = self._product(x.reshape(*tokens, math.prod(features)))
        return _placed(result.reshape(*tokens, *self.out_features), out_sharding)


class _PackedEmbed(nnx.Embed):
    """Dequantizes only the rows that are asked for."""

    embedding: Any

    def __call__(self, inputs: Array, out_sharding: object = None) -> Array:
        if not jnp.issubdtype(inputs.dtype, jnp.integer):
            raise ValueError(f"inputs must be integers, got {inputs.dtype}")
        q = self.embedding.stored
        # As in nnx.Embed, an index that is out of range gives NaN.
        rows = jnp.take(jnp.arange(len(q)), inputs.reshape(-1), fill_value=-1)
        values = jnp.where(rows[:, None] < 0, jnp.nan, q[rows].dequantize())
        (values,) = self.promote_dtype((values,), dtype=self.dtype, inexact=False)
        return _placed(values.reshape(*inputs.shape, q.shape[1]), out_sharding)


# Pickles reach these through the public class.
for _cls in (Packed, _Parts, PackedVariable, _PackedGeneral, _PackedEmbed):
    _cls.__module__, _cls.__qualname__ = "lowbit.jax_backend", f"QuantizedLinear.{_cls.__name__}"
    setattr(QuantizedLinear, _cls.__name__, _cls)


def pack(module: Any, attribute: str, q: QTensor[Array], is_transposed: bool) -> None:
    """Puts `q`, or with `is_transposed` its transpose, in the place of a parameter.

    For an `nnx.LinearGeneral` that may be the kernel as a matrix.
    """
    end_recipe(module)
    features: tuple[int, ...] = ()
    packed: type | None = None
    if attribute == "kernel" and isinstance(module, nnx.Linear):
        packed = QuantizedLinear
    elif attribute == "kernel" and is_general(module) and q.ndim == len(matrix_shape(module)):
        packed, features = _PackedGeneral, (*module.in_features, *module.out_features)
    elif attribute == "embedding" and isinstance(module, nnx.Embed) and not is_transposed:
        packed = _PackedEmbed
    setattr(module, attribute, PackedVariable(q, is_transposed, features))
    if packed is not None:
        own: type = type(module)
        object.__setattr__(module, "__class__", _joined(own, packed))


@functools.cache
def _joined(cls: type, packed: type) -> type:
    """A user's subclass keeps its own methods, and its `super()` is the packed layer."""
    if issubclass(cls, packed) or issubclass(packed, cls):
        return cls if issubclass(cls, packed) else packed

    def reduce(self: Any, protocol: int) -> tuple[object, ...]:
        return QuantizedLinear._blank, (cls, packed), self.__getstate__()

    members = {"__module__": cls.__module__, "__reduce_ex__": reduce}
    return type(cls.__name__, (cls, packed), members)


def _placed(values: Array, sharding: object) -> Array:
    return values if sharding is None else _shards.resharded(values, sharding)


def _refuse_write() -> NoReturn:
    raise TypeError("a packed kernel is read-only: assign a new QTensor to the layer's weight")


def _as_weight(weight: object) -> QTensor[Array]:
    if not isinstance(weight, QTensor):
        raise TypeError(f"weight must be a QTensor, got {kind_of(weight)}: quantize it first")
    if not isinstance(weight.codes, (Array, np.ndarray)):
        raise TypeError(
            f"weight must be a QTensor of JAX or NumPy arrays, got {kind_of(weight.codes)}"
        )
    return jax.tree.map(jnp.asarray, weight)


def _as_bias(bias: Any, size: int) -> Any:
    bias = jnp.asarray(bias) if isinstance(bias, np.ndarray) else bias
    values = bias[...] if isinstance(bias, nnx.Variable) else bias
    if not isinstance(values, Array) or not jnp.issubdtype(values.dtype, jnp.floating):
        got = values.dtype if isinstance(values, Array) else kind_of(values)
        raise TypeError(f"bias must be a JAX array of floats or None, got {got}")
    if values.shape != (size,):
        raise ValueError(f"bias must have the shape {(size,)}, got {values.shape}")
    return bias if isinstance(bias, nnx.Variable) else nnx.Param(bias)
