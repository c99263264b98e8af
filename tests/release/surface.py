"""Describes the public names, signatures and flags, and finds the changes that break a caller.

A description is a dict of plain data, in which every key is optional:

    arguments    each one's [name, kind, default], with None as the default of a required one
    holds        what must stay in it: a module's `__all__`, a class's bases, a tuple's items
    value        a constant's repr
"""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

MODULES = [
    "lowbit",
    "lowbit.backend",
    "lowbit.formats",
    "lowbit.overflow",
    "lowbit.quantization",
    "lowbit.rounding",
    "lowbit.stable",
    "lowbit.numpy_backend",
    "lowbit.testing",
    "lowbit.checkpoints",
    "lowbit.cli",
    "lowbit.torch_backend",
    "lowbit.torch_backend.optim",
    "lowbit.jax_backend",
    "lowbit.jax_backend.optim",
]
# Their signatures are Python's, so only their presence is recorded.
SPECIAL_METHOD = re.compile(
    "__(r?(add|sub|mul|truediv|floordiv|mod|pow|matmul)|abs|neg|pos|lt|le|gt|ge"
    "|bool|int|float|complex|format|len|iter|contains|getitem|setitem|enter|exit|array)__"
)
BY_POSITION = ("positional_only", "positional_or_keyword", "argument", "repeated argument")
UNNAMED = ("positional_only", "var_positional", "var_keyword", "argument", "repeated argument")


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "lowbit"


def describe(thing):
    if inspect.ismodule(thing):
        return {"holds": sorted(thing.__all__)}
    if isinstance(thing, tuple):
        return {"holds": list(thing)}
    if inspect.isclass(thing):
        return {"arguments": arguments(thing), "holds": public_bases(thing)}
    return {"arguments": arguments(thing)} if callable(thing) else {"value": repr(thing)}


def arguments(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception's class has no signature.
        return []
    return [
        [
            each.name,
            each.kind.name.lower(),
            None if each.default is each.empty else repr(each.default),
        ]
        for each in parameters
    ]


def public_bases(cls):
    """Those that `isinstance` and `except` may name."""
    import lowbit.checkpoints

    exported = {*lowbit.__all__, *lowbit.checkpoints.__all__}
    bases = [base for base in cls.__mro__[1:-1] if base.__name__ in exported or not is_ours(base)]
    return sorted(
        {base.__name__ for base in bases} - {"ABC", "Generic", "_TensorBase", "TensorBase"}
    )


def members(cls):
    """The public members that lowbit gives a class, and not its framework or Python."""
    names = {*getattr(cls, "__dataclass_fields__", ())}
    for base in filter(is_ours, cls.__mro__):
        names.update(vars(base))
    return sorted(name for name in names if not name.startswith("_") or SPECIAL_METHOD.match(name))


def describe_member(cls, name):
    if name in getattr(cls, "__dataclass_fields__", ()):
        return {}
    member = getattr(cls, name)
    if isinstance(member, (bool, int, str)):
        return describe(member)
    overrides = any(name in vars(base) for base in cls.__mro__ if not is_ours(base))
    if overrides or SPECIAL_METHOD.match(name) or not callable(member):
        return {}
    return describe(member) if is_ours(inspect.unwrap(member)) else {}


def look_up(path):
    """Today's description of "module", "module:name" or "module:Class.member"; None if gone."""
    module, _, name = path.partition(":")
    owner, _, member = name.partition(".")
    importlib.import_module(module)  # A missing framework is not a dropped name.
    try:
        thing = pkgutil.resolve_name(f"{module}:{owner}")
        return describe_member(thing, member) if member else describe(thing)
    except AttributeError:
        return None


def python_names():
    """The description of every public path. A class's members stand under its first path only."""
    found, classes = {}, set()
    for module in map(importlib.import_module, MODULES):
        paths = [module.__name__]
        for name in sorted(module.__all__):
            paths.append(f"{module.__name__}:{name}")
            thing = getattr(module, name)
            if inspect.isclass(thing) and thing not in classes:
                classes.add(thing)
                paths += [f"{module.__name__}:{name}.{member}" for member in members(thing)]
        found.update({path: look_up(path) for path in paths})
    for path, description in found.items():
        if path.endswith(":Report"):  # Only lowbit makes one.
            del description["arguments"]
    return found


def commands():
    """The description of each command, with a flag as a keyword argument."""
    import typer.main

    from lowbit.cli._commands import app

    def described(command):
        found = []
        for each in command.params:
            kind = "flag" if getattr(each, "is_flag", False) else each.param_type_name
            kind = f"repeated {kind}" if each.multiple or each.nargs == -1 else kind
            default = None if each.required else repr(each.default)
            found += [[name, kind, default] for name in [*each.opts, *each.secondary_opts]]
        return {"arguments": found}

    root = typer.main.get_command(app)
    return {
        "lowbit": {**described(root), "holds": root.context_settings["help_option_names"]},
        **{f"lowbit {name}": described(command) for name, command in root.commands.items()},
    }


def schemas():
    """The operators' schemas in a process that has imported the torch backend and nothing else."""
    code = """if True:
        import lowbit.torch_backend, torch
        for schema in torch._C._jit_get_all_schemas():
            if schema.name.startswith(("lowbit::", "custom::")):
                print(schema)
    """
    return sorted(subprocess.check_output([sys.executable, "-c", code], text=True).splitlines())


def breaks(released, today):
    """What a caller of the `released` description would trip over in today's."""
    if today is None:
        return ["it is gone"]
    found = [
        f"it has lost {x}" for x in released.get("holds", ()) if x not in today.get("holds", ())
    ]
    if "value" in released and released["value"] != today.get("value"):
        found.append(f"it was {released['value']}, and is {today.get('value')}")
    if "arguments" in released:
        if "arguments" not in today:
            return [*found, "it can't be called"]
        old, new = as_callers_see(released["arguments"]), as_callers_see(today["arguments"])
        found += [f"{x} was {old[x]}, and is {new.get(x)}" for x in old if old[x] != new.get(x)]
        found += [f"{x} is new and required" for x in new if x not in old and new[x]["required"]]
    return found


def as_callers_see(arguments):
    """Leaves out the names that a caller can't write, and the order of keywords."""
    seen = {}
    for place, (name, kind, default) in enumerate(arguments):
        position = place if kind in BY_POSITION else None
        label = name if kind not in UNNAMED else kind if position is None else f"argument {place}"
        required = default is None and not kind.startswith("var_")
        seen[label] = {"kind": kind, "position": position, "default": default, "required": required}
    return seen
