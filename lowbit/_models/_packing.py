"""Quantizes the weights of a model's chosen layers. The model is not touched."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Callable

from lowbit._models._choice import Layer, ModuleT, warn_if_none
from lowbit._typing import ArrayT, Key
from lowbit.backend import Backend
from lowbit.checkpoints._fused import fused_groups
from lowbit.quantization import QTensor, Scheme, as_scheme, quantize
from lowbit.quantization._api import quantize_sharing
from lowbit.quantization._plan import rule_of
from lowbit.rounding import _checks


def keys_by_name(backend: Backend, rounding: str, key: Key) -> Callable[[str], int | None]:
    """Gives each layer a key of its own, the same in every framework. `key` is read once."""
    _checks.mode(rounding, True)
    if rounding != "stochastic":
        return lambda name: None
    seed = backend.key(key).to_bytes(8, "little")

    def key_of(name: str) -> int:
        digest = hashlib.blake2b(name.encode(), digest_size=8, key=seed).digest()
        return int.from_bytes(digest, "little")

    return key_of


def packed_weights(
    backend: Backend,
    layers: Sequence[Layer[ModuleT]],
    values_of: Callable[[Layer[ModuleT]], ArrayT],
    scheme: Scheme | str,
    rounding: str,
    key: Key,
    scale_rule: str | None,
) -> list[QTensor[ArrayT]]:
    """Each layer's weight as [out, in], so that its blocks run along the axis that is summed."""
    scheme = as_scheme(scheme)
    rule_of(scheme, scale_rule)
    key_of = keys_by_name(backend, rounding, key)
    warn_if_none(layers, stacklevel=3)
    by_name = {layer.weight_name: layer for layer in layers}
    packed: dict[str, QTensor[ArrayT]] = {}

    def rows_of(name: str) -> ArrayT:
        values = values_of(by_name[name])
        return backend.xp.matrix_transpose(values) if by_name[name].transposed else values

    for group in fused_groups(by_name) if scheme.global_scale else [[name] for name in by_name]:
        weights, keys = list(map(rows_of, group)), [key_of(by_name[name].name) for name in group]
        if len(group) > 1:
            found = quantize_sharing(
                weights, scheme, rounding=rounding, keys=keys, scale_rule=scale_rule
            )
        else:  # This one warns of a scheme that doesn't suit the weight.
            found = [
                quantize(weights[0], scheme, rounding=rounding, key=keys[0], scale_rule=scale_rule)
            ]
        packed.update(zip(group, found))
    return [packed[layer.weight_name] for layer in layers]
