"""Packs the weights of a live model."""

from __future__ import annotations

from torch import Tensor, nn

from lowbit import _interrupts
from lowbit._models._choice import Layer, PatternsLike
from lowbit._models._packing import packed_weights
from lowbit._typing import Key
from lowbit.quantization import Scheme
from lowbit.torch_backend import _state
from lowbit.torch_backend._layers._choice import chosen
from lowbit.torch_backend._layers._holding import pack, ready_to_save
from lowbit.torch_backend._layers._weight import PackedWeight
from lowbit.torch_backend._tensors import TENSORS


def quantize_model(
    model: nn.Module,
    scheme: Scheme | str,
    *,
    skip: PatternsLike = (),
    include: PatternsLike = (),
    rounding: str = "nearest",
    key: Key = None,
    scale_rule: str | None = None,
) -> list[str]:
    """Packs the model's linear layers in place, and returns their names.

    Each `nn.Linear` and GPT-2 `Conv1D` becomes a `QuantizedLinear`, with blocks along its inputs.
    Stacked experts are packed too, and are listed by their weights' names. Layers that engines fuse
    (q, k, v; gate, up; experts) share one global scale. After an error the model is as it was.

    Args:
        model: Its embeddings, heads, routers, tied weights and LoRA adapters are left alone, and
            so are the layers that a 16-bit model keeps in float32.
        scheme: A `Scheme` or its name.
        skip: Weights to leave alone too: parts of their names, with shell wildcards, or regular
            expressions after ``re:``. A pattern that matches nothing is an error.
        include: Linear layers and embeddings to pack although they are left alone by default.
        rounding: As in `quantize`.
        key: As in `quantize`. Each layer draws its own bits from it.
        scale_rule: As in `quantize`.

    >>> model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 64), nn.Linear(64, 10))
    >>> quantize_model(model, "nvfp4", skip="2")
    ['1']
    >>> model[1]
    QuantizedLinear(in_features=64, out_features=64, bias=True, scheme=nvfp4)
    """
    layers = chosen(model, skip, include, embeddings=True)
    packed = packed_weights(TENSORS, layers, _weight_of, scheme, rounding, key, scale_rule)
    with _interrupts.held():
        for layer, q in zip(layers, packed):
            pack(layer.path, layer.module, layer.attribute, PackedWeight.of(q, layer.transposed))
        ready_to_save(model)
    return [layer.name for layer in layers]


def _weight_of(layer: Layer[nn.Module]) -> Tensor:
    weight = getattr(layer.module, layer.attribute)
    if _state.is_dtensor(weight):
        raise TypeError(f"{layer.weight_name} is sharded: call quantize_model on the whole model")
    return weight.detach()
