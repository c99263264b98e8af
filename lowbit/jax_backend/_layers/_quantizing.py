"""Packs the weights of a live Flax NNX model."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from lowbit import _interrupts
from lowbit._models._choice import Layer, PatternsLike
from lowbit._models._packing import packed_weights
from lowbit._typing import Key
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._layers._choice import chosen, is_general, matrix_shape
from lowbit.jax_backend._layers._holding import pack
from lowbit.quantization import Scheme


def quantize_model(
    model: nnx.Module,
    scheme: Scheme | str,
    *,
    skip: PatternsLike = (),
    include: PatternsLike = (),
    rounding: str = "nearest",
    key: Key = None,
    scale_rule: str | None = None,
) -> list[str]:
    """Makes each `nnx.Linear` of the model a `QuantizedLinear`, in place, and returns their names.

    An `nnx.LinearGeneral`, and so attention, is packed too. Blocks run along a layer's inputs. The
    arguments are those of torch's `quantize_model`, and so are the bytes, for the same names,
    weights and `key`. After an error the model is as it was.

    >>> model = nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), nnx.relu)
    >>> quantize_model(model, "nvfp4")
    ['layers.0']
    >>> model.layers[0].weight
    QTensor(nvfp4, shape=(8, 64), dtype=float32, nbytes=292)
    """
    layers = chosen(model, skip, include)
    packed = packed_weights(ARRAYS, layers, _weight_of, scheme, rounding, key, scale_rule)
    with _interrupts.held():
        for layer, q in zip(layers, packed):
            pack(layer.module, layer.attribute, q, layer.transposed)
    return [layer.name for layer in layers]


def _weight_of(layer: Layer[Any]) -> Array:
    values = getattr(layer.module, layer.attribute).get_value()
    if isinstance(values, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{layer.weight_name} has no values: call quantize_model inside nnx.eval_shape, or "
            "fill the model with load_quantized"
        )
    values = jnp.asarray(values)
    return values.reshape(matrix_shape(layer.module)) if is_general(layer.module) else values
