"""Packs the weights of a live Flax NNX model."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from jax import Array

from lowbit import _interrupts
from lowbit._models._choice import PatternsLike
from lowbit._models._packing import packed_weights
from lowbit._typing import Key
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._layers._choice import chosen
from lowbit.jax_backend._layers._holding import pack
from lowbit.quantization import QTensor, Scheme
from lowbit.quantization._qtensor import assemble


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

    Blocks run along a layer's inputs. The arguments are those of torch's `quantize_model`, and so
    are the bytes, for the same names, weights and `key`. After an error the model is as it was.

    >>> model = nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), nnx.relu)
    >>> quantize_model(model, "nvfp4")
    ['layers.0']
    >>> model.layers[0].weight
    QTensor(nvfp4, shape=(8, 64), dtype=float32, nbytes=292)
    """
    layers = chosen(model, skip, include, embeddings=True)
    packed = packed_weights(
        ARRAYS,
        layers,
        lambda layer: jnp.asarray(getattr(layer.module, layer.attribute)[...]),
        scheme,
        rounding,
        key,
        scale_rule,
    )
    packed = list(map(ready_to_scan, packed))
    with _interrupts.held():
        for layer, q in zip(layers, packed):
            pack(layer.module, layer.attribute, q, layer.transposed)
    return [layer.name for layer in layers]


def ready_to_scan(q: QTensor[Array]) -> QTensor[Array]:
    """Each of a stack of layers gets a copy of a single or global scale."""
    parts = [jnp.broadcast_to(x, q.shape[:-2]) if x.ndim == 0 else x for x in q._parts]
    return assemble(parts, q.scheme, q._dtype, q._padding)
