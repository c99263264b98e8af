"""`fp8` and `fp8_row` on a GPU's FP8 units: values on the CPU, and the choice on fake tensors."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowbit
from lowbit import E4M3, E5M2, Recipe, Scheme
from lowbit.jax_backend import _arrays
from lowbit.layers import _training
from lowbit.torch_backend import _fp8, _internals
from lowbit.torch_backend._layers._training import _product
from lowbit.torch_backend._tensors import TENSORS
from tests.processes import run_with_four_jax_devices
from tests.torch_backend.fake_cuda import Calls, cuda, fake_calls
from tests.training.common import each_framework, error, in_jax, in_torch, layer, operands

each_fp8 = pytest.mark.parametrize("recipe", ["fp8", "fp8_row"])


def uneven(tokens=48, inputs=32, outputs=64):
    """X, W and G, whose rows and columns all differ in size, so that a misplaced scale shows."""
    return [
        each
        * np.geomspace(1, 9, len(each), dtype="f")[:, None]
        * np.linspace(1, 5, each.shape[1], dtype="f")
        for each in operands(tokens, inputs, outputs)
    ]


def in_numpy(recipe, x, weight, g):
    """The three products, in float64, of the operands that NumPy dequantizes."""
    backend, recipe = lowbit.backend_of(x), lowbit.as_recipe(recipe)
    pairs = (
        _training.output_factors(backend, recipe, x, weight, 0),
        _training.dx_factors(backend, recipe, g, weight, 0),
        _training.dw_factors(backend, recipe, g, _training.keep(backend, recipe, x, 0), 0),
    )
    return [np.float64(pair.a) @ pair.b for pair in pairs]


def give_jax_units(patch):
    patch.setattr(_arrays.Arrays, "_has_fp8_units", lambda self, x: True)
    _arrays._jitted.cache_clear()


@pytest.fixture
def units(monkeypatch):
    """The CPU passes for such a GPU. Both frameworks can multiply FP8 there too."""
    _internals.look_up("scaled_mm")
    monkeypatch.setattr(_fp8, "has_units", lambda device: True)
    give_jax_units(monkeypatch)
    yield
    _arrays._jitted.cache_clear()


@each_fp8
@each_framework
def test_the_products_are_those_of_the_dequantized_operands(run, recipe, units):
    with Calls() as calls:
        got = run(layer(recipe), *uneven())
    assert max(map(error, got, in_numpy(recipe, *uneven()))) < 1e-6
    assert len(calls.of("_scaled_mm")) == (3 if run is in_torch else 0)


@each_fp8
@each_framework
def test_what_is_not_finite_reaches_all_that_its_block_does(run, recipe, units):
    x, weight, g = uneven()
    x[3, 5], g[7, 9] = np.inf, np.nan
    for got, right in zip(run(layer(recipe), x, weight, g), in_numpy(recipe, x, weight, g)):
        assert np.isnan(right).any()
        assert np.array_equal(np.isnan(got), np.isnan(right))


@each_fp8
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_result_is_rounded_once_after_the_bias(recipe, dtype, units):
    x, weight, g = (torch.from_numpy(each / 8).to(dtype) for each in uneven())
    y, dx, dw = in_numpy(recipe, *(each.float().numpy() for each in (x, weight, g)))
    bias = torch.from_numpy(-y[0]).float()  # It cancels the first row, but for the sums' error.
    got = layer(recipe)(x.requires_grad_(), weight.requires_grad_(), bias)
    assert got.dtype == dtype
    assert got[0].abs().max() < 1e-5 * abs(y[0]).max()
    for gradient, right in zip(torch.autograd.grad(got, (x, weight), g), (dx, dw)):
        assert error(gradient.float(), right) < torch.finfo(dtype).eps / 2


def test_transforms_take_the_wide_product(units):
    x, weight, g = map(torch.from_numpy, uneven())

    def loss(weight, x):
        return (layer("fp8")(x, weight) * g).sum()

    with Calls() as calls:
        found = torch.vmap(torch.func.grad(loss), (None, 0))(weight, torch.stack([x, 2 * x]))
    assert not calls.of("_scaled_mm")
    assert error(found[1], 2 * in_numpy("fp8", *uneven())[2]) < 1e-6


@pytest.mark.whole
def test_compiled_with_any_number_of_tokens(units):
    torch.compiler.reset()
    compiled = torch.compile(layer("fp8_row"), fullgraph=True, dynamic=True)
    for arrays, products in ((uneven(48), 3), (uneven(50), 2)):
        in_torch(compiled, *arrays)
        with torch.profiler.profile() as profile:
            got = in_torch(compiled, *arrays)
        assert max(map(error, got, in_numpy("fp8_row", *arrays))) < 1e-6
        assert sum(event.name == "aten::_scaled_mm" for event in profile.events()) == products


@pytest.mark.parametrize(
    ("array", "fits"),
    [
        (torch.from_numpy, None),
        (torch.from_numpy, "fp16"),
        pytest.param(jnp.asarray, "fp16", marks=pytest.mark.whole),
    ],
)
def test_a_healthy_layer_is_watched_without_alarm(array, fits, units):
    got, report = lowbit.watch(layer("fp8_row"), fits=fits)(*map(array, uneven()[:2]))
    assert error(got, in_numpy("fp8_row", *uneven())[0]) < 1e-6
    assert (report.first, report.unsure) == (None, [])


def products_on_cuda(patch, recipe, sizes=(48, 32, 64), dtype=torch.bfloat16, gpu=(8, 9)):
    """Which of Y, dX and dW go to the scaled product, whose fake kernel checks CUDA's layouts."""
    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr("torch._subclasses.fake_tensor.init_gpu_context", lambda device: None)
    patch.setattr(torch.cuda, "get_device_capability", lambda device: gpu)
    (tokens, inputs, outputs), recipe, found = sizes, lowbit.as_recipe(recipe), []
    with fake_calls() as calls:
        x, weight = cuda(tokens, inputs, dtype=dtype), cuda(outputs, inputs, dtype=dtype)
        g = cuda(tokens, outputs, dtype=torch.promote_types(dtype, torch.float32))
        kept = _training.keep(TENSORS, recipe, x, 0)
        for name, factors in (
            ("Y", _training.output_factors(TENSORS, recipe, x, weight, 0)),
            ("dX", _training.dx_factors(TENSORS, recipe, g, weight, 0)),
            ("dW", _training.dw_factors(TENSORS, recipe, g, kept, 0)),
        ):
            _product(factors, dtype)
            found += [name] * (len(calls.of("_scaled_mm")) - len(found))
    assert not any(keywords.get("use_fast_accum") for _, keywords in calls.of("_scaled_mm"))
    return " ".join(found)


@pytest.mark.parametrize(
    ("recipe", "options", "products"),
    [
        ("fp8", {}, "Y dX dW"),
        ("fp8_row", {"gpu": (10, 0)}, "Y dX dW"),
        (Recipe("fp8_row", "fp8", "fp8", hadamard=16), {"sizes": (7, 32, 64)}, "Y dX dW"),
        ("fp8", {"gpu": (8, 6)}, ""),
        ("fp8", {"dtype": torch.float64}, ""),
        ("fp8_row", {"sizes": (1, 32, 64)}, "Y dX"),
        ("fp8", {"sizes": (48, 40, 64)}, ""),
        ("fp8", {"sizes": (48, 32, 40)}, "dW"),
        ("fp8", {"sizes": (0, 32, 64)}, ""),
        (Recipe("fp8", Scheme(E5M2), Scheme(E5M2)), {}, "Y dW"),
        (Recipe("fp8", "fp8"), {}, "Y"),
        (Recipe(Scheme("e4m3fnuz"), "fp8", Scheme(E4M3, (None, 1))), {}, ""),
        (Recipe(Scheme(E4M3, None, "e8m0"), "fp8"), {}, ""),
        ("fp8_block", {}, ""),
    ],
)
def test_the_choice_on_cuda(recipe, options, products, monkeypatch):
    assert products_on_cuda(monkeypatch, recipe, **options) == products


def test_rocm_and_a_torch_without_the_product_take_the_wide_one(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", "6.4")
        assert products_on_cuda(patch, "fp8", gpu=(9, 4)) == ""
    monkeypatch.setitem(_internals._PATHS, "scaled_mm", "torch:_gone")
    monkeypatch.delitem(vars(_internals), "scaled_mm", raising=False)
    assert products_on_cuda(monkeypatch, "fp8") == ""


def pretend_in_jax(patch, platform, capability):
    client = SimpleNamespace(platform_version=f"PJRT C API\n{platform}")
    gpu = SimpleNamespace(client=client, compute_capability=capability)
    patch.setattr(jax, "local_devices", lambda: [gpu])


@pytest.mark.parametrize(
    ("platform", "capability", "served"),
    [("cuda 13000", "10.0", True), ("cuda 12080", "8.6", False), ("rocm 60400", "gfx942", False)],
)
def test_the_choice_in_jax(platform, capability, served, monkeypatch):
    pretend_in_jax(monkeypatch, platform, capability)
    assert _arrays.ARRAYS._has_fp8_units(None) == served


def test_xla_gets_products_of_fp8_without_fast_accumulation(monkeypatch):
    pretend_in_jax(monkeypatch, "cuda 12080", "8.9")
    _arrays._jitted.cache_clear()
    step = jax.jit(jax.value_and_grad(lambda *arrays: layer("fp8")(*arrays).sum(), (0, 1)))
    text = step.trace(*uneven()[:2]).lower(lowering_platforms=("cuda",)).as_text()
    _arrays._jitted.cache_clear()
    dots = re.findall(r"dot_general.*precision = \[HIGHEST, HIGHEST\] : (.*)", text)
    assert [re.findall(r"x(f\w+)>", dot) for dot in dots] == [
        [first, "f8E4M3FN", "f32"] for first in ("f8E4M3FN", "f8E5M2", "f8E5M2")
    ]


def on_four_devices():
    give_jax_units(pytest.MonkeyPatch())

    @jax.jit
    def both(x, weight, g):
        y, backward = jax.vjp(layer("fp8_row"), x, weight)
        return y, *backward(jnp.zeros_like(y) + g)

    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    shardings = [NamedSharding(mesh, spec) for spec in (P("data"), P("data", "model"), P())]
    with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
        got = both(*map(jax.device_put, uneven(), shardings))
    assert max(map(error, got, in_numpy("fp8_row", *uneven()))) < 1e-6


@pytest.mark.whole
def test_sharded_in_jax():
    run_with_four_jax_devices(on_four_devices)


# FP8 units keep about 14 bits of each partial sum.
@pytest.mark.gpu
@each_fp8
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu_in_torch(recipe, compiled):
    if not _fp8.has_units(torch.device("cuda")):
        pytest.skip("torch has no GPU with FP8 units")
    function = torch.compile(layer(recipe), fullgraph=True) if compiled else layer(recipe)

    def on_the_gpu(x, weight):
        return function(x.cuda(), weight.cuda()).cpu()

    x, weight, g = uneven(272, 4096, 528)
    got = in_torch(on_the_gpu, x, weight, g)
    assert max(map(error, got, in_numpy(recipe, x, weight, g))) < 1e-3
    x[3, 5] = np.inf
    assert np.isnan(in_torch(on_the_gpu, x, weight, g)[0][3]).all()
    with Calls() as calls:
        layer(recipe)(torch.ones(1, 32).cuda(), torch.ones(16, 32).cuda())
    assert calls.of("_scaled_mm")


@pytest.mark.gpu
@each_fp8
def test_on_a_gpu_in_jax(recipe):
    if not _arrays.ARRAYS._has_fp8_units(jnp.zeros(())):
        pytest.skip("JAX has no GPU with FP8 units")
    x, weight, g = uneven(272, 4096, 528)
    got = in_jax(layer(recipe), x, weight, g)
    assert max(map(error, got, in_numpy(recipe, x, weight, g))) < 1e-3
    x[3, 5] = np.inf
    assert np.isnan(in_jax(layer(recipe), x, weight, g)[0][3]).all()
    program = jax.jit(layer(recipe)).lower(x, weight).compile().as_text()
    assert "__cublas$lt$matmul$f8" in program or "gemm_fusion" in program  # XLA's Triton kernel.
