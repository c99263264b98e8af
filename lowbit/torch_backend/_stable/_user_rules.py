"""`register_scale_rule` for torch's operators."""

from __future__ import annotations

import contextvars
import importlib
import inspect
import secrets
from typing import Any, Callable

import torch

from lowbit.stable import _options
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._stable import _shortcuts
from lowbit.torch_backend._stable._registry import is_composite, mapped, written
from lowbit.torch_backend._stable._storage import as_stensor, converted, float_tensors, is_float

RULES: dict[Operator, Callable[..., object]] = {}
_running = contextvars.ContextVar[tuple[Operator, ...]]("running", default=())


def _overloads(op: object) -> list[Operator]:
    """Of an operator in any of its guises, `torch.sin` among them."""
    if isinstance(op, torch.library.CustomOpDef):
        op = _internals.overload_of(op)
    elif inspect.isbuiltin(op) and (op.__module__ or "").partition(".")[0] == "torch":
        op = getattr(torch.ops.aten, op.__name__, None)
    if isinstance(op, _internals.OpOverload):
        return [op]
    if not isinstance(op, _internals.OpOverloadPacket):
        return []
    forms = [getattr(op, name) for name in op.overloads()]
    forms = [form for form in forms if _internals.has_kernel(form.name())]
    return [form for form in forms if not written(form)] or forms


def register(op: object, rule: Callable[..., object]) -> bool:
    forms = _overloads(op)
    reached = [form for form in forms if not is_composite(form)]
    if forms and not reached:
        raise ValueError(
            f"torch builds {forms[0]} from other operators before any rule could see it: register "
            "rules for those of them that have none"
        )
    if any(form in _shortcuts.OPERATIONS for form in reached):
        raise ValueError(f"{reached[0]} is what rules are made of, so its own cannot be replaced")
    RULES.update(dict.fromkeys(reached, rule))
    if reached:  # torch's cache of compiled graphs would serve those made with an earlier rule.
        config = importlib.import_module("torch.compiler.config")
        config.cache_key_tag += secrets.token_hex(4)  # type: ignore[attr-defined]
    return bool(forms)


def applies(operator: Operator) -> bool:
    """Not inside its own rule, which may call the operator on smaller numbers."""
    return operator in RULES and operator not in _running.get()


def _with_defaults(operator: Operator, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """torch leaves out those that have their default value, though the rule may ask for them."""
    try:
        inspect.signature(RULES[operator]).bind(*args, **kwargs)
    except TypeError:
        rest = _internals.schema_of(operator).arguments[len(args) :]
        args = [*args, *(a.default_value for a in rest if not a.kwarg_only)]
        kwargs = {**{a.name: a.default_value for a in rest if a.kwarg_only}, **kwargs}
    except ValueError:  # It has no signature, as torch's own functions don't.
        pass
    return args, kwargs


def run(operator: Operator, /, *args: object, **kwargs: object) -> Any:
    given = float_tensors((*args, *kwargs.values()))
    operands, options = _with_defaults(operator, args, kwargs)
    if not written(operator):
        operands, options = mapped(as_stensor, operands), mapped(as_stensor, options)
    outer, before = _options.current(), _running.set((*_running.get(), operator))
    try:
        inner = _options.applied(outer and outer._replace(data="mantissa"))
        with inner, torch.no_grad(), _internals.with_torch_function():
            found = RULES[operator](*operands, **options)
    finally:
        _running.reset(before)
    if written(operator) or operator.is_view:
        return found

    def result(x: object) -> object:
        is_operand = is_float(x) and any(x is each for each in given)
        return converted(x, x.dtype) if is_float(x) and is_operand else as_stensor(x)

    return mapped(result, found)
