"""torch's private names are in one module, and a missing one costs only what needs it."""

import ast
import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import lowbit
from lowbit.torch_backend import _internals, _state, keep_in_fp32, repair
from lowbit.torch_backend._overflow import _schemas
from lowbit.torch_backend._stable import _linalg, _operators, _shortcuts
from tests.overflow.networks import Net, half, nothing_is_left

ENTRIES = {**_internals._PATHS, **_internals._ATTRIBUTES}
SOURCES = {path: path.read_text() for path in Path(lowbit.__file__).parent.rglob("*.py")}
PYTHONS = {"_asdict", "_fields", "_getframe", "_make", "_replace"}
AS_TEXT = {
    "AccumulateGrad",
    "Error",
    "_orig_mod",
    "_engine_run_backward",
    "_dynamo_marked_constant",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


@pytest.fixture(scope="module")
def own_names():
    """The private attributes that lowbit defines, and that torch's usual objects don't have."""
    names = {path.stem for path in SOURCES} | PYTHONS
    for path in SOURCES.keys() - {Path(_internals.__file__)}:
        for node in ast.walk(ast.parse(SOURCES[path])):
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                names.add(node.name)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names - torchs_names()


def torchs_names():
    samples = torch.ones(1), nn.Module(), torch.ops.aten.add.Tensor
    return {name for sample in samples for name in dir(sample) if is_private(name)} - {"_name"}


def private_names(source, own):
    as_text = AS_TEXT | torchs_names()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield ".".join(parts)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            if text.startswith(("torch.ops.lowbit.", "_internals.")):
                continue
            of_torch = text.startswith(("torch.", "aten.", "Tensor.", "nn."))
            if of_torch or not (node.attr in own or text.startswith("self._")):
                yield text
        elif isinstance(node, ast.Constant) and (
            node.value in as_text or str(node.value).startswith("torch._")
        ):
            yield node.value


def test_no_other_module_names_one(own_names):
    found = {
        (path.name, name)
        for path, source in SOURCES.items()
        if "torch_backend" in path.parts and path.name != "_internals.py"
        for name in private_names(source, own_names)
    }
    assert found == set()


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._is_tracing()",
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch._ops import OpOverload",
        "aten._conj.default",
        "operator._schema",
        "self.module._forward_hooks",
        "node._sequence_nr()",
        "vars(module)['_buffers']",
        "type(node).__name__ == 'AccumulateGrad'",
    ],
)
def test_the_scan_finds_them(own_names, source):
    assert list(private_names(source, own_names))


def test_importing_needs_none():
    code = (
        "import pkgutil, sys, torch\n"
        "pkgutil.resolve_name = lambda path: torch.no_such_name\n"
        "import lowbit.torch_backend\n"
        "loaded = {'torch._dynamo', 'torch.distributed.tensor'} & set(sys.modules)\n"
        "assert not loaded, loaded\n"
        "assert 'lowbit.torch_backend._overflow._watcher' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def watches():
    net = Net()
    for fits, x in (("fp16", torch.ones(2)), (None, half(1, 1))):
        step = lowbit.watch(lambda x: net.to(x.dtype)(x).sum().backward(), fits=fits)
        assert step(x)[1].events[0].module == "body.2"
    with torch.inference_mode():
        assert lowbit.watch(net)(x)[1].first.module == "body.2"


def repairs():
    model = nn.Sequential(Net(), nn.BatchNorm1d(2)).half()
    x = half([1, 1], [-1, -1])
    assert repair(model, lambda: model(x)) == ["0.body.2", "1"]  # Its variance overflows too.
    assert keep_in_fp32(model, "0")(x).tolist() == [[1, 1], [-1, -1]]


def scales():
    w = torch.tensor([2.0**100], requires_grad=True)
    lowbit.stabilize(lambda x: (x * x * 2).log2().sum())(w).to_array().backward()
    assert w.grad.item() == pytest.approx(2.0**-99 / 0.693147)
    s = lowbit.stensor(w.detach())
    assert (s * s + s * s).unsqueeze_(0).log2().tolist() == [[201]]
    assert torch.linalg.det(s[None]).item() == 2.0**100


def has_gradients():
    x = torch.tensor([1.1], requires_grad=True)
    lowbit.round_to(x, "e4m3").sum().backward()
    assert x.grad.item() == 1


FEATURES = [watches, repairs, scales, has_gradients]


def forget_what_was_looked_up():
    for name in ENTRIES:
        vars(_internals).pop(name, None)
    caches = _schemas.traits_of, _operators._handler, _shortcuts._constant
    for cached in (*caches, _linalg._factors_the_transpose, _state._questions):
        cached.cache_clear()


@pytest.fixture(scope="module")
def used():
    """The entries that each feature looks up. To hide any other could make no difference to it."""
    found = {}
    for feature in FEATURES:
        forget_what_was_looked_up()
        feature()
        found[feature] = ENTRIES.keys() & vars(_internals)
    yield found
    forget_what_was_looked_up()


@pytest.mark.parametrize("name", ENTRIES)
def test_a_missing_one_costs_only_its_features(name, used, monkeypatch):
    getattr(_internals, name)  # This torch has it.
    table = _internals._PATHS if name in _internals._PATHS else _internals._ATTRIBUTES
    monkeypatch.setitem(table, name, f"{table[name]}_is_gone")
    forget_what_was_looked_up()
    assert lowbit.encode(torch.tensor([1.0, -2.0]), "e4m3").view(torch.uint8).tolist() == [56, 192]
    for feature in (each for each in FEATURES if name in used[each]):
        with contextlib.suppress(_internals.MissingInternal):
            feature()
        assert nothing_is_left(nn.Module())


def test_the_error_names_what_is_missing(monkeypatch):
    monkeypatch.setitem(_internals._PATHS, "make_wrapper", "torch:Tensor._gone")
    monkeypatch.delitem(vars(_internals), "make_wrapper", raising=False)
    with pytest.raises(RuntimeError, match=r"needs torch\.Tensor\._gone, .* upgrade lowbit"):
        lowbit.stensor(torch.ones(1))
    watches()
