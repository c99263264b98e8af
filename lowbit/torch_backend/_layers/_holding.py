"""Modules that hold a packed weight where they had a parameter.

`pack(layer, "weight", ...)` drops that parameter, and gives the module the buffers ``weight_codes``
and ``weight_stored_scales``. They are the only copy, so whatever swaps buffers, as offloading and
`torch.func` do, is seen. Then it changes the module's class to one whose ``weight`` is a
`PackedWeight` of those buffers. The module stays the same object, with its hooks and its aliases.

In a `state_dict` they are ``weight.codes``, ``weight.stored_scales`` and ``weight.header``, which
is a layout that `Checkpoint` reads. GPT-2's weights are [in, out] and are packed as [out, in], so
theirs are ``weight.transposed.codes`` and so on.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, nn

from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES
from lowbit._models import _transformers
from lowbit.quantization import QTensor
from lowbit.quantization._qtensor import PART_NAMES, assemble, parse_header
from lowbit.torch_backend import _internals
from lowbit.torch_backend._layers import _rules
from lowbit.torch_backend._layers._choice import is_conv1d
from lowbit.torch_backend._layers._multiplying import multiply
from lowbit.torch_backend._layers._use_recipe import end_recipe
from lowbit.torch_backend._layers._weight import PackedWeight, refuse_write


class Packing:
    """How one weight is stored.

    Attributes:
        is_transposed: Whether the codes are the other way round from the module's attribute.
        was_conv1d: Whether that attribute is the other way round from the parameter it replaced.
    """

    def __init__(self, attribute: str, header: str, is_transposed: bool, was_conv1d: bool) -> None:
        self.header, self.is_transposed, self.was_conv1d = header, is_transposed, was_conv1d
        self.scheme, self.dtype, self.padding = parse_header(header)
        self.buffers = [
            f"{attribute}_{part}" for part in PART_NAMES[: 2 + self.scheme.global_scale]
        ]
        self.key = f"{attribute}.transposed." if is_transposed != was_conv1d else f"{attribute}."
        # Kept between calls, for as long as they are of the module's present buffers.
        self.qtensor: QTensor[Tensor] | None = None
        self.weight: PackedWeight | None = None


class Holder(nn.Module):
    """A module with packed weights."""

    _packings: dict[str, Packing]

    def _stored(self, attribute: str) -> QTensor[Tensor]:
        packing = self._packings[attribute]
        parts: list[Any] = [self._buffers[name] for name in packing.buffers]
        if torch.compiler.is_compiling():
            return assemble(parts, packing.scheme, packing.dtype, packing.padding)
        q = packing.qtensor
        if q is None or not all(map(operator.is_, parts, q._parts)):
            q = packing.qtensor = assemble(parts, packing.scheme, packing.dtype, packing.padding)
        return q

    def _packed_weight(self, attribute: str) -> PackedWeight:
        packing, q = self._packings[attribute], self._stored(attribute)
        if torch.compiler.is_compiling():
            return PackedWeight.of(q, packing.is_transposed)
        weight = packing.weight
        if weight is None or weight.stored is not q:
            weight = packing.weight = PackedWeight.of(q, packing.is_transposed)
        return weight

    def _store(
        self, attribute: str, q: QTensor[Tensor], is_transposed: bool, was_conv1d: bool
    ) -> None:
        packing = Packing(attribute, q._header(), is_transposed, was_conv1d)
        for part in PART_NAMES:
            self._buffers.pop(f"{attribute}_{part}", None)
        for name, tensor in zip(packing.buffers, q._parts):
            self.register_buffer(name, tensor.contiguous(), persistent=False)
        self._packings = {**vars(self).get("_packings", {}), attribute: packing}

    def _replace_stored(self, attribute: str, q: QTensor[Tensor]) -> None:
        packing = self._packings[attribute]
        self._store(attribute, q, packing.is_transposed, packing.was_conv1d)

    def _with_whole_weights(self) -> dict[str, object]:
        """Its attributes for `detect_overflow` and `tensor_stats`, to which a code says nothing."""
        parts = [name for packing in self._packings.values() for name in packing.buffers]
        buffers = {name: x for name, x in self._buffers.items() if name not in parts}
        weights = {name: self._packed_weight(name) for name in self._packings}
        own = {name: buffers if x is self._buffers else x for name, x in vars(self).items()}
        return {**weights, **own, "_packings": None}

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_packings", ()):
            super().__setattr__(name, value)
            return
        if not isinstance(value, (QTensor, PackedWeight)):
            refuse_write(f"assigning a {kind_of(value)} to {name}")
        old, new = self._packed_weight(name), _as_weight(name, value)
        if (new.shape, new.device) != (old.shape, old.device):
            raise ValueError(
                f"{name} must have the shape {tuple(old.shape)} and be on {old.device}, got "
                f"{tuple(new.shape)} on {new.device}"
            )
        stored = _in_dtype(new.stored, old.dtype)
        self._store(name, stored, new.is_transposed, self._packings[name].was_conv1d)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `half` and the like move the codes and scales, and never convert them."""
        moved = {name: _moved(self._stored(name), fn) for name in self._packings}
        names = [name for packing in self._packings.values() for name in packing.buffers]
        hidden = {name: self._buffers.pop(name) for name in names}
        try:
            _internals.module_converter_of(super())(fn, recurse)
        finally:
            self._buffers.update(hidden)
        for name, q in moved.items():
            self._replace_stored(name, q)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, packing in self._packings.items():
            for part, tensor in self._stored(name).state_dict().items():
                destination[prefix + packing.key + part] = tensor
        _internals.state_saver_of(super())(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assigns = bool(local_metadata.get("assign_to_params_buffers"))
        for name, packing in self._packings.items():
            whole, start = prefix + name, prefix + packing.key
            keys = [key for key in state_dict if key == whole or key.startswith(f"{whole}.")]
            given = {key.removeprefix(start): state_dict.pop(key) for key in keys}
            if not given:
                missing_keys.extend(start + part for part in self._stored(name).state_dict())
                continue
            try:
                _check_way_round(given, packing)
                self._load_packed(name, given, assigns)
            except (TypeError, ValueError) as error:  # These are raised even if not `strict`.
                error_msgs.append(f"{whole} is packed in {packing.scheme}: {error}")
        _internals.state_loader_of(super())(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_packed(self, name: str, state: Mapping[str, Tensor], assigns: bool) -> None:
        old, new = self._stored(name), QTensor.from_state_dict(state)
        if (new.scheme, new.shape) != (old.scheme, old.shape):
            raise ValueError(
                f"it has the shape {old.shape}, and the state has {new.scheme} of shape {new.shape}"
            )
        if not assigns:
            device = new.device if old.codes.is_meta else old.device
            new = old._with_parts([part.to(device, copy=True) for part in new._parts])
        self._replace_stored(name, new)

    def __reduce_ex__(self, protocol: Any) -> tuple[object, ...]:
        """Pickles name only the module's first class, and `QuantizedLinear`."""
        first = _FIRST_CLASS.get(type(self), type(self))
        state = self.__getstate__()
        state["_packings"] = {
            name: (packing.header, packing.is_transposed, packing.was_conv1d)
            for name, packing in self._packings.items()
        }
        if first is type(self):
            return functools.partial(first.__new__, first), (), state
        return QuantizedLinear._blank, (first, tuple(self._packings)), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        packings = {name: Packing(name, *rest) for name, rest in state["_packings"].items()}
        super().__setstate__({**state, "_packings": packings})
        _rules.add_grouped_products()


class QuantizedLinear(Holder, nn.Linear):
    """A linear layer whose weight stays packed. Gradients go to its input and its bias.

    Its `weight` acts as the QTensor, and as a read-only tensor of its values. `to` and `half` move
    it and set its dtype, and never round a scale. Its `state_dict` holds plain tensors.

    Args:
        weight: A QTensor of shape [out, in]. It is shared, or copied if it holds NumPy arrays.
        bias: A tensor of shape [out], which becomes a parameter.

    >>> import torch, lowbit
    >>> layer = QuantizedLinear(lowbit.quantize(torch.ones(2, 64), "mxfp4"), torch.ones(2))
    >>> layer(torch.ones(64)).tolist()
    [65.0, 65.0]
    >>> list(layer.state_dict())
    ['weight.codes', 'weight.stored_scales', 'weight.header', 'bias']
    """

    __module__ = "lowbit.torch_backend"  # Pickles name it.

    def __init__(self, weight: QTensor[Tensor], bias: Tensor | None = None) -> None:
        packed = _as_weight("weight", weight)
        if packed.ndim != 2:
            raise ValueError(f"weight must have the shape [out, in], got {tuple(packed.shape)}")
        if bias is not None:
            _check_bias(bias, packed)
            bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        nn.Module.__init__(self)  # nn.Linear's would make a dense weight.
        self.out_features, self.in_features = packed.shape
        # Slices of a QTensor share its single or global scale, which safetensors would refuse.
        q = packed.stored
        q = q._with_parts([part.clone() if part.ndim == 0 else part for part in q._parts])
        self._store("weight", q, packed.is_transposed, was_conv1d=False)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        return self._packed_weight("weight")

    def forward(self, input: Tensor) -> Tensor:
        is_in_out = self._packings["weight"].is_transposed
        return multiply(input, self._stored("weight"), self.bias, is_in_out)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self._packings['weight'].scheme}"

    @classmethod
    def _blank(cls, first: type, attributes: tuple[str, ...]) -> object:
        return object.__new__(functools.reduce(_holding, attributes, first))

    @classmethod
    def _save_pretrained(cls, model: nn.Module, /, *args: object, **options: object) -> object:
        """It is here so that the pickle of a packed transformers model can name it."""
        return _transformers.save_packed(model, *args, **options)


__test__ = {"QuantizedLinear": QuantizedLinear}  # doctest passes over a class of another module.
_FIRST_CLASS: dict[type, type] = {}  # Of each class that `_holding` has made.


def pack(path: str, module: Any, attribute: str, weight: PackedWeight) -> None:
    """Puts `weight` in the place of a parameter of its shape, or of what replaced that."""
    end_recipe(module, attribute)
    held = packings(module).get(attribute)
    # A forward that is not the class's own, or an adapter around it, counts on [in, out].
    is_relied_on = "forward" in vars(module) or path.endswith("base_layer")
    becomes_linear = is_conv1d(type(module)) and not is_relied_on
    was_conv1d = attribute == "weight" and (held.was_conv1d if held else becomes_linear)
    if held is None:
        delattr(module, attribute)
        if was_conv1d:
            module.in_features, module.out_features = weight.shape
        first: type = type(module)
        module.__class__ = QuantizedLinear if was_conv1d else _holding(first, attribute)
    module._store(attribute, weight.stored, weight.is_transposed != was_conv1d, was_conv1d)
    _rules.add_grouped_products()


def ready_to_save(model: nn.Module) -> None:
    """Sets up `save_pretrained` of each transformers model in `model` that has packed weights."""
    for each in filter(_transformers.is_model, model.modules()):
        if any(map(packings, each.modules())):
            _transformers.save_by(each, QuantizedLinear._save_pretrained)


def packings(module: nn.Module) -> Mapping[str, Packing]:
    return module._packings if isinstance(module, Holder) else {}


@functools.cache
def _holding(cls: type, attribute: str) -> type:
    """A subclass whose `attribute` is packed. It keeps the name, which transformers goes by."""
    if cls is nn.Linear and attribute == "weight":
        return QuantizedLinear
    if issubclass(cls, Holder):
        bases: tuple[type, ...] = (cls,)
    elif issubclass(cls, nn.Linear) and attribute == "weight":
        bases = (cls, QuantizedLinear)
    else:
        bases = (Holder, cls)
    weight = property(lambda self: self._packed_weight(attribute))
    made = type(cls.__name__, bases, {attribute: weight, "__module__": cls.__module__})
    _FIRST_CLASS[made] = _FIRST_CLASS.get(cls, cls)
    return made


def _as_weight(name: str, value: object) -> PackedWeight:
    if isinstance(value, PackedWeight):
        return value
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} must be a QTensor, got {kind_of(value)}: quantize it first")
    if isinstance(value.codes, np.ndarray):  # As `Checkpoint.quantized` gives.
        value = value._with_parts([torch.from_numpy(np.array(part)) for part in value._parts])
    if not isinstance(value.codes, Tensor):
        raise TypeError(
            f"{name} must be a QTensor of torch tensors or NumPy arrays, got {kind_of(value.codes)}"
        )
    return PackedWeight.of(value)


def _check_way_round(state: Mapping[str, Tensor], packing: Packing) -> None:
    if "codes" not in state and any(key.endswith(".codes") for key in state):
        raise ValueError(
            f"it takes {packing.key}codes, and the state has {min(state)}, whose blocks run along "
            "the other axis: load its file with load_quantized"
        )


def _check_bias(bias: object, weight: PackedWeight) -> None:
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        got = bias.dtype if isinstance(bias, Tensor) else kind_of(bias)
        raise TypeError(f"bias must be a tensor of floats or None, got {got}")
    if (bias.shape, bias.device) != (weight.shape[:1], weight.device):
        raise ValueError(
            f"bias must have the shape {tuple(weight.shape[:1])} and be on the weight's device, "
            f"{weight.device}, got {tuple(bias.shape)} on {bias.device}"
        )


def _in_dtype(q: QTensor[Tensor], dtype: torch.dtype) -> QTensor[Tensor]:
    name = str(dtype).removeprefix("torch.")
    if name not in FLOAT_DTYPES:
        raise TypeError(f"a packed layer computes in {', '.join(FLOAT_DTYPES)}, got {dtype}")
    return q._in_dtype(name)


def _moved(q: QTensor[Tensor], fn: Callable[[Tensor], Tensor]) -> QTensor[Tensor]:
    """An empty tensor shows what `fn` does to the dtype. Scales pass through it as integers."""
    like = fn(torch.empty(0, dtype=getattr(torch, q._dtype), device=q.device))
    parts = []
    for part in q._parts:
        bits = part.view(torch.int32) if part.is_floating_point() else part
        moved = fn(bits)  # `Module.type` converts even integers.
        parts.append(moved.view(part.dtype) if moved.dtype == bits.dtype else part.to(like.device))
    return _in_dtype(q._with_parts(parts), like.dtype)
