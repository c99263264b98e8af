"""Flax NNX modules that hold a packed weight where they had a parameter.

`pack(layer, "kernel", ...)` puts a `PackedVariable` in the kernel's place, and makes the layer a
`QuantizedLinear`. It stays the same object. Its state then has ``kernel.transposed.codes`` and so
on: plain arrays, under names that `Checkpoint` reads. They are "transposed" because a kernel is
[in, out], and is packed as [out, in].
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from lowbit._arguments import kind_of
from lowbit.jax_backend._layers._use_recipe import end_recipe
from lowbit.layers._api import packed_product
from lowbit.quantization import QTensor
from lowbit.quantization._qtensor import PART_NAMES, assemble, parse_header
from lowbit.quantization._transposing import transposed


class Packed(nnx.Variable):  # type: ignore[type-arg]
    """Codes or scales. It is no `nnx.Param`, so `nnx.grad` and optimizers pass over it."""


class _Parts(nnx.Module):
    def _keep(self, q: QTensor[Array]) -> None:
        self._text = q._header()
        for name, part in zip(PART_NAMES, q._parts):
            setattr(self, name, Packed(part))
        # For files. Like the other parts, it has the first axes that a scan runs over.
        text = np.frombuffer(self._text.encode(), np.uint8)
        self.header = Packed(jnp.broadcast_to(text, (*q.shape[:-2], len(text))))

    def _stored(self) -> QTensor[Array]:
        scheme, dtype, padding = parse_header(self._text)
        parts = [getattr(self, name)[...] for name in PART_NAMES[: 2 + scheme.global_scale]]
        return assemble(parts, scheme, dtype, padding)


class PackedVariable(_Parts):
    """Reads as the parameter that it replaces, by dequantizing, and refuses writes."""

    def __init__(self, q: QTensor[Array], is_transposed: bool) -> None:
        self.is_transposed = is_transposed
        if is_transposed:
            self.transposed = nnx.data(_Parts())
        (self.transposed if is_transposed else self)._keep(q)

    @property
    def stored(self) -> QTensor[Array]:
        return (self.transposed if self.is_transposed else self)._stored()

    @property
    def shape(self) -> tuple[int, ...]:
        *first, rows, columns = self.stored.shape
        return (*first, columns, rows) if self.is_transposed else (*first, rows, columns)

    @property
    def dtype(self) -> Any:
        return self.stored.dtype

    @property
    def value(self) -> Array:
        values = self.stored.dequantize()
        return values.mT if self.is_transposed else values

    @value.setter
    def value(self, _: object) -> NoReturn:
        _refuse_write()

    def __getitem__(self, index: Any) -> Array:
        return self.value[index]

    def __setitem__(self, index: object, _: object) -> NoReturn:
        _refuse_write()

    def __jax_array__(self) -> Array:
        return self.value


class QuantizedLinear(nnx.Linear):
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
    kernel: Any

    def __init__(self, weight: QTensor[Array], bias: Array | None = None) -> None:
        _check_weight(weight)
        if weight.ndim != 2:
            raise ValueError(f"weight must have the shape [out, in], got {weight.shape}")
        self.out_features, self.in_features = weight.shape
        self.kernel = PackedVariable(weight, is_transposed=True)
        self.bias = nnx.data(None if bias is None else _as_bias(bias, self.out_features))
        self.use_bias = bias is not None

    @property
    def weight(self) -> QTensor[Array]:
        """[out, in]. It is a copy if a checkpoint had it the other way round."""
        return self.kernel.stored if self.kernel.is_transposed else transposed(self.kernel.stored)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _check_weight(value)
            if value.shape != self.weight.shape:
                raise ValueError(
                    f"weight must have the shape {self.weight.shape}, got {value.shape}"
                )
            name, value = "kernel", PackedVariable(value, is_transposed=True)
        elif name == "kernel" and not isinstance(value, PackedVariable):
            _refuse_write()
        super().__setattr__(name, value)

    def __call__(self, inputs: Array, out_sharding: object = None) -> Array:
        q, bias = self.kernel.stored, None if self.bias is None else self.bias[...]
        if hasattr(self, "promote_dtype"):  # It was an nnx.Linear, and keeps that one's settings.
            if self.dot_general is not jax.lax.dot_general:
                return super().__call__(inputs, out_sharding=out_sharding)
            like = jnp.zeros((), q.dtype)
            inputs, _, bias = self.promote_dtype((inputs, like, bias), dtype=self.dtype)
            if (wanted := getattr(self, "preferred_element_type", None)) is not None:
                inputs = inputs.astype(wanted)
        result = packed_product(inputs, q, bias, not self.kernel.is_transposed)
        return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


__test__ = {"QuantizedLinear": QuantizedLinear}  # doctest passes over a class of another module.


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
        values = values.reshape(*inputs.shape, q.shape[1])
        return values if out_sharding is None else jax.sharding.reshard(values, out_sharding)


# Pickles reach these through the public class.
for _cls in (Packed, _Parts, PackedVariable, _PackedEmbed):
    _cls.__module__, _cls.__qualname__ = "lowbit.jax_backend", f"QuantizedLinear.{_cls.__name__}"
    setattr(QuantizedLinear, _cls.__name__, _cls)


def pack(module: Any, attribute: str, q: QTensor[Array], is_transposed: bool) -> None:
    """Puts `q`, or with `is_transposed` its transpose, in the place of a parameter."""
    end_recipe(module)
    setattr(module, attribute, PackedVariable(q, is_transposed))
    if isinstance(module, nnx.Linear) and attribute == "kernel":
        object.__setattr__(module, "__class__", _joined(type(module), QuantizedLinear))
    elif isinstance(module, nnx.Embed) and attribute == "embedding" and not is_transposed:
        object.__setattr__(module, "__class__", _joined(type(module), _PackedEmbed))


@functools.cache
def _joined(cls: type, packed: type) -> type:
    """A user's subclass keeps its own methods, and its `super()` is the packed layer."""
    if issubclass(cls, packed) or issubclass(packed, cls):
        return cls if issubclass(cls, packed) else packed
    return type(cls.__name__, (cls, packed), {"__module__": cls.__module__})


def _refuse_write() -> NoReturn:
    raise TypeError("a packed kernel is read-only: assign a new QTensor to the layer's weight")


def _check_weight(weight: object) -> None:
    if not isinstance(weight, QTensor):
        raise TypeError(f"weight must be a QTensor, got {kind_of(weight)}: quantize it first")
    if not isinstance(weight.codes, Array):
        raise TypeError(f"weight must be a QTensor of JAX arrays, got {kind_of(weight.codes)}")


def _as_bias(bias: Any, size: int) -> Any:
    values = bias[...] if isinstance(bias, nnx.Variable) else bias
    if not isinstance(values, Array) or not jnp.issubdtype(values.dtype, jnp.floating):
        got = values.dtype if isinstance(values, Array) else kind_of(values)
        raise TypeError(f"bias must be a JAX array of floats or None, got {got}")
    if values.shape != (size,):
        raise ValueError(f"bias must have the shape {(size,)}, got {values.shape}")
    return bias if isinstance(bias, nnx.Variable) else nnx.Param(bias)
