"""Runs an operator that has no scale rule on plain floats, and checks what goes in and comes out.

``torch.sin(s)`` runs on float64 if every value fits that. ``torch.special.zeta(s, 2)`` at 2000
passes that test, but gives a 0 that `_losses` knows to be none. Either failure is an error, or NaN
in traced code. Of another library's operator nothing is known, so its 0 or inf only warns.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.layers._ops import LINEAR
from lowbit.stable import _losses, _options
from lowbit.stable._errors import lost_result, no_rule, refused
from lowbit.torch_backend import _internals, _register
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._layers._multiplying import of_parts
from lowbit.torch_backend._stable import _indexing, _storage
from lowbit.torch_backend._stable._registry import mapped, name_of, promoted, run_plainly, written
from lowbit.torch_backend._stable._storage import PRECISION, Stored, float_tensors, to_number
from lowbit.torch_backend._state import is_readable
from lowbit.torch_backend._tensors import TENSORS

# Their results depend on the dtype, or they have no float64 kernel.
_DTYPE_BOUND = str.split(
    "nextafter nan_to_num linalg_pinv linalg_lstsq hash_tensor histc histogram "
    "_histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors "
    "mkldnn_rnn_layer mkldnn_rnn_layer_backward _ctc_loss _ctc_loss_backward quantize_per_tensor "
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask "
    "miopen_batch_norm miopen_batch_norm_backward"
)
# For an infinite order they look for the difference that equals the rounded distance.
_FIND_THEIR_RESULT = ("_cdist_backward", "_pdist_backward")
# They write to their running statistics, though their schemas don't say so.
_KEEP_STATISTICS = str.split(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats "
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)
# They overwrite all of their first argument.
DRAWS = str.split("uniform_ normal_ bernoulli_ random_ exponential_ cauchy_ geometric_ log_normal_")
_CONTINUOUS = ("uniform", "normal", "exponential", "cauchy", "log_normal")
# These compute nothing that a rule could, so `strict` lets them pass.
_NEED_NO_RULE = (*DRAWS, "_to_copy", "_assert_tensor_metadata", "is_set_to", "dense_dim")
_NEED_NO_RULE += (
    "sparse_dim",
    _internals.TO_SPARSE,
    "_sparse_coo_tensor",
    "sparse_compressed_tensor",
)


class _Unruled(threading.local):
    name = ""
    """The last operator that `strict` would have refused. A compiled `stabilize` looks here."""


unruled = _Unruled()


def _targets(operator: Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    names = (a.name for a in _internals.schema_of(operator).arguments)
    given = dict(zip(names, args), **kwargs)
    changed = [a.name for a in written(operator)]
    if name_of(operator) in _KEEP_STATISTICS and given.get("training", True):
        changed += ["running_mean", "running_var"]
    return float_tensors(map(given.get, changed))


def _check_strict(operator: Operator, floats: Sequence[Tensor]) -> None:
    if name_of(operator).startswith(_NEED_NO_RULE) or 0 in floats[0].shape:
        return
    unruled.name, options = str(operator), _options.current()
    if options is not None and options.strict:
        raise refused(str(operator))


def may_have_lost(result: Tensor) -> bool:
    if not is_readable(result):
        return not result.is_meta
    if result.numel() == 0:
        return False
    least, most = result.abs().aminmax()
    return not torch.finfo(result.dtype).tiny <= least.item() <= most.item() < math.inf


def _packed_weight(name: str, operands: Any) -> Any:
    """Its float32 values, if that operator of lowbit's is a product with one."""
    if name == "_grouped_product":
        return of_parts(*operands[2:6]).dequantize("float32")
    read = _register.reader_of(name) if name == "_linear" else None
    return None if read is None else LINEAR.weight(TENSORS, read(operands)[1])


def _lost(operator: Operator, operands: Args, result: Tensor) -> Tensor | None:
    """Where the operator has lost a value of `result`, if it may have."""
    name, pointwise = name_of(operator).removesuffix("_"), torch.Tag.pointwise in operator.tags
    if torch.Tag.nondeterministic_seeded in operator.tags:
        scales = [abs(x) for x in operands if isinstance(x, float) and x]
        risky = name == "log_normal" or not all(1e-30 < x < 1e30 for x in scales)
        return (result == 0) | result.isinf() if name in _CONTINUOUS and risky else None
    if not may_have_lost(result):
        return None
    tensors = [x for x in _internals.tree_leaves(operands) if isinstance(x, Tensor)]
    tensors = [TENSORS._stored_values(x)[0] for x in tensors]
    weight = _packed_weight(name, operands) if operator.namespace == "lowbit" else None
    if weight is not None:
        return _losses.lost_in_packed_product(TENSORS.xp, tensors, weight, result)
    if operator.namespace != "aten":
        seen = is_readable(result)
        if operator.namespace != "lowbit" and (
            not seen or _losses.suspect(TENSORS.xp, tensors, result)
        ):
            _losses.warn_of_unknown(str(operator), seen)
        return None
    if name == "special_zeta":  # Its poles depend on both operands, and one may be a number.
        tensors = [x if isinstance(x, Tensor) else result.new_full((), x) for x in operands]
    power = operands[2 if name == "_cdist_forward" else -1] if "dist_forward" in name else None
    degree = power if isinstance(power, float) and 1 < power < math.inf else None
    return _losses.lost(TENSORS.xp, name, tensors, result, pointwise, degree)


def _narrowed(operator: Operator, sparse: Tensor, dtype: torch.dtype) -> Tensor:
    """A sparse tensor holds plain floats only."""
    values = TENSORS._stored_values(sparse)[0]
    _storage.fitted(
        to_number(values), dtype, lost_result(str(operator), f"a sparse {dtype} tensor")
    )
    return sparse.to(dtype)


def on_plain_floats(operator: Operator, /, *args: object, **kwargs: Any) -> object:
    floats = float_tensors((*args, *kwargs.values()))
    _check_strict(operator, floats)
    name, targets = name_of(operator), _targets(operator, args, kwargs)
    asked, scalars = kwargs.get("dtype"), (x for x in args if isinstance(x, float))
    widen = (
        operator.namespace == "aten"
        and name not in _DTYPE_BOUND
        and not (name in _FIND_THEIR_RESULT and math.inf in scalars)
        and torch.Tag.nondeterministic_seeded not in operator.tags
        and all(x.layout is torch.strided for x in floats)
        and kwargs.get("layout") in (None, torch.strided)
    )
    wide = TENSORS._widest(floats[0])
    copies: dict[int, Tensor] = {}
    unfit = []

    def widened(dtype: torch.dtype) -> torch.dtype:
        return dtype if not widen else wide.to_complex() if dtype.is_complex else wide

    def operand(x: object) -> object:
        if not _storage.is_float(x):
            return x
        if id(x) not in copies:
            dtype = widened(x.dtype)
            if not isinstance(x, Stored):
                copies[id(x)] = x.to(dtype)
            elif x is args[0] and name in DRAWS:
                copies[id(x)] = torch.empty_like(x._mantissa)
            else:
                plain = _storage.to_plain(to_number(x), dtype)
                unfit.append(_storage.unfit(to_number(x), plain, normal=widen))
                if is_readable(plain) and unfit[-1].any():
                    raise no_rule(str(operator), str(dtype).removeprefix("torch."))
                copies[id(x)] = plain
        return copies[id(x)]

    operands, options = mapped(operand, args), mapped(operand, kwargs)
    if asked in PRECISION:
        options["dtype"] = widened(asked)
    originals = {id(copies[id(x)]): x for x in targets}
    keeps = targets and name not in DRAWS
    before = (
        mapped(lambda x: x.clone() if id(x) in originals else x, operands) if keeps else operands
    )
    results = run_plainly(operator, *operands, **options)
    precision = PRECISION[asked] if asked in PRECISION else promoted(floats)

    def checked(x: Tensor) -> Tensor:
        lost = _lost(operator, before, x)
        if lost is not None and not is_readable(lost):
            x = torch.where(lost, torch.nan, x)
        elif lost is not None and lost.any():
            raise lost_result(str(operator), str(x.dtype).removeprefix("torch."))
        for mask in unfit:
            if not is_readable(mask):
                pointwise = torch.Tag.pointwise in operator.tags
                x = torch.where(mask if pointwise else mask.any(), torch.nan, x)
        return x

    def result(x: object) -> object:
        if id(x) in originals:
            return originals[id(x)]
        if not _storage.is_float(x):
            return x
        if x.layout is not torch.strided:
            return _narrowed(operator, x, precision.to_complex() if x.is_complex() else precision)
        return _storage.from_number(
            to_number(checked(x)), precision if widen else PRECISION[x.dtype]
        )

    found = mapped(result, results)
    changed = [(x, checked(copies[id(x)])) for x in targets if copies[id(x)] is not x]
    for target, new in changed:
        _indexing.store(operator, target, _storage.converted(new, target.dtype), resize=True)
    return found
