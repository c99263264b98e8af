"""Finds the arrays and numbers inside whatever holds them.

The leaves of {"loss": 2.5, "layers": [linear]} are 2.5 and the layer's weight and bias. Its
`in_features` is a setting, and is left out. The walk keeps its own stack, so no nest is too deep.
"""

from __future__ import annotations

import array
import contextlib
import enum
import functools
import numbers
import types
from collections import deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Callable

from lowbit._dispatch import find_backend

_COLLECTIONS = (list, tuple, set, frozenset, deque, KeysView, ValuesView, ItemsView, Iterator)
_WITHOUT_NUMBERS = (str, bytes, type, enum.Enum, types.ModuleType, types.FunctionType)


def is_array(value: object) -> bool:
    try:
        find_backend("value", value)
    except TypeError:
        return False
    return True


# The capabilities do not import each other, so these two go by the members.
def is_stensor(value: object) -> bool:
    return hasattr(type(value), "to_array") and hasattr(type(value), "exponent")


def is_qtensor(value: object) -> bool:
    return hasattr(type(value), "dequantize") and hasattr(value, "scheme")


def leaves(nest: object) -> list[Any]:
    """The arrays and numbers in collections, mappings, iterators and the attributes of objects.

    The numbers in a callable, such as a module, are its settings, and are left out.
    """
    if _is_leaf(nest):
        return [nest]
    # The usual nests, in steps that any torch can compile.
    if type(nest) is list or type(nest) is tuple or type(nest) is dict:
        values = list(nest.values() if type(nest) is dict else nest)
        if all([_is_leaf(value) for value in values]):  # noqa: C419
            return values
    return [
        value
        for value, in_callable in _visit(nest, for_values=True)
        if _is_leaf(value) and not (in_callable and isinstance(value, (int, float)))
    ]


def named(holder: object) -> dict[str, Any]:
    """The arrays of a module or a mapping, by their paths. Private names are left out of those, so
    a torch module's are as in its `state_dict`."""
    found: dict[str, Any] = {}
    seen: dict[int, object] = {}
    pending = [("", holder)]
    while pending:
        path, value = pending.pop()
        if value is None or isinstance(value, (numbers.Number, *_WITHOUT_NUMBERS)):
            continue
        if _is_leaf(value):
            found.setdefault(path, value)
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += [(".".join(filter(None, (path, name))), x) for name, x in _parts(value)][
                ::-1
            ]
    return found


def _parts(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(str(key), each) for key, each in value.items()]
    if isinstance(value, _COLLECTIONS):
        return [(str(place), each) for place, each in enumerate(_children(value, False))]
    children = _children(value, for_values=True)
    names = ["" if name.startswith("_") else name for name in _attributes(value, for_values=True)]
    return list(zip([*names, *[""] * len(children)], children))


def walk(nest: object, whole: Callable[[object], bool] | None = None) -> Iterator[Any]:
    """Everything in the nest, holders first. Iterators, and all that is `whole`, stay closed."""
    return (value for value, _ in _visit(nest, False, whole))


def _visit(
    nest: object, for_values: bool, whole: Callable[[object], bool] | None = None
) -> Iterator[tuple[object, bool]]:
    """Each value, and whether a callable holds it.

    With `for_values`, iterators are run through, what is held twice comes twice, and what stands
    for an array is not taken apart.
    """
    seen: dict[int, object] = {}
    path = [(id(seen), iter([nest]), False)]
    while path:
        holder, values, in_callable = path[-1]
        for value in values:
            if value is None or isinstance(value, _WITHOUT_NUMBERS) or id(value) in seen:
                continue
            yield value, in_callable
            is_closed = _is_leaf(value) if for_values else _is_plain(value)
            if not (is_closed or (whole is not None and whole(value))):
                seen[id(value)] = value
                children = iter(_children(value, for_values))
                path.append((id(value), children, in_callable or callable(value)))
                break
        else:
            path.pop()
            if for_values:
                seen.pop(holder, None)


def captured(function: types.FunctionType) -> dict[str, Any]:
    """The variables from outside that a Python function names, in its inner functions too."""
    found, codes = {}, [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        found.update(
            {n: function.__globals__[n] for n in code.co_names if n in function.__globals__}
        )
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It is not bound yet.
            found[name] = cell.cell_contents
    return found


def rebind(function: types.FunctionType, name: str, value: object) -> None:
    """Sets one of the variables that are `captured`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if name in cells:
        cells[name].cell_contents = value
    else:
        function.__globals__[name] = value


def held_by(fn: object) -> list[object]:
    """What a function refers to, or what a partial or a bound method holds."""
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords, held_by(fn.func)]
    if isinstance(fn, types.MethodType):
        return [fn.__self__]
    if isinstance(fn, types.FunctionType):
        return [captured(fn), fn.__defaults__, fn.__kwdefaults__]
    return []


def _is_plain(value: object) -> bool:
    return not isinstance(value, (list, tuple, dict)) and (
        isinstance(value, (int, float)) or is_array(value) or isinstance(value, numbers.Number)
    )


def _is_leaf(value: object) -> bool:
    """Also what stands for an array, and whose attributes, if any, are not its values."""
    if _is_plain(value):
        return True
    kind = type(value)
    foreign = hasattr(kind, "__array__") and not hasattr(kind, "__jax_array__")
    return foreign or kind is array.array or is_stensor(value) or is_qtensor(value)


def _children(value: object, for_values: bool) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, _COLLECTIONS):
        return list(value) if for_values or not isinstance(value, Iterator) else []
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    named = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return [*_attributes(value, for_values).values(), *named]


def _attributes(value: Any, for_values: bool) -> Mapping[str, object]:
    if for_values and hasattr(type(value), "_with_whole_weights"):  # A packed torch module.
        return value._with_whole_weights()
    return getattr(value, "__dict__", {})
