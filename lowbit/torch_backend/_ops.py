"""The operators behind every rounding function: one pure, and one that declares its write.

Exported and traced programs hold calls to them, so their schemas must keep working.
"""

from __future__ import annotations

from typing import Any

import torch

from lowbit._conversion import Conversion
from lowbit.torch_backend import _gradients, _kernels

LIBRARY = torch.library.Library("lowbit", "FRAGMENT")

# `stream` holds a (key, offset) for each example, which the first axes of `x` count under vmap.
# `index_strides`, unless empty, place the other axes in a larger array of which `x` is a shard.
_ARGUMENTS = "Tensor x, str conversion, Tensor? stream, SymInt[] index_strides"
TAGS = (torch.Tag.pt2_compliant_tag,)
LIBRARY.define(f"_convert({_ARGUMENTS}) -> Tensor", tags=TAGS)
LIBRARY.define(f"_convert_out({_ARGUMENTS}, Tensor(a!) out) -> ()", tags=TAGS)
LIBRARY.impl("_convert", _kernels.convert, "CompositeExplicitAutograd")
LIBRARY.impl("_convert", _gradients.autograd_kernel, "Autograd", with_keyset=True)
LIBRARY.impl("_convert_out", _kernels.convert_out, "CompositeExplicitAutograd")
convert = torch.ops.lowbit._convert.default
convert_out = torch.ops.lowbit._convert_out.default


def _int64_scalar(value: int) -> torch.Tensor:
    return torch.full((), value, dtype=torch.int64, device="cpu")


# Opaque to Inductor, whose kernels can't take a symbolic key of 2**63 or more to subtract 2**64.
LIBRARY.define("_int64_scalar(SymInt value) -> Tensor", tags=TAGS)
LIBRARY.impl("_int64_scalar", _int64_scalar, "CompositeExplicitAutograd")
torch.library.register_fake("lowbit::_int64_scalar", _int64_scalar, lib=LIBRARY)
int64_scalar = torch.ops.lowbit._int64_scalar.default


def call(
    conversion: Conversion,
    x: torch.Tensor,
    stream: torch.Tensor | None,
    index_strides: list[int],
    out: torch.Tensor | None,
) -> torch.Tensor:
    text = conversion.to_text()
    if out is None:
        return convert(x, text, stream, index_strides)
    if _gradients.is_transformed():  # Every transform has a rule for this write.
        return out.copy_(convert(x, text, stream, index_strides))
    convert_out(x, text, stream, index_strides, out)
    return out


@torch.library.register_fake(convert, lib=LIBRARY)
def _(x: torch.Tensor, text: str, stream: Any, index_strides: list[int]) -> torch.Tensor:
    return x.new_empty(x.shape, dtype=_kernels.check(x, text, stream, index_strides))


torch.library.register_fake(convert_out, _kernels.check_out, lib=LIBRARY)


def _count_write(keys: Any, *arguments: Any) -> None:
    """Lets autograd notice that a tensor which it had saved is overwritten."""
    out = arguments[-1]
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode, and can be written only there: clone it")
    with torch._C._AutoDispatchBelowADInplaceOrView():
        convert_out.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *arguments)
    torch.autograd.graph.increment_version(out)


LIBRARY.impl("_convert_out", _count_write, "ADInplaceOrView", with_keyset=True)


def _convert_examples(info: Any, dims: Any, x: Any, text: str, stream: Any, strides: Any) -> Any:
    x = x.expand(info.batch_size, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
    if stream is not None:
        stream = stream[None] if dims[2] is None else stream.movedim(dims[2], 0)
    return convert(x, text, stream, strides), 0


torch.library.register_vmap(convert, _convert_examples, lib=LIBRARY)
