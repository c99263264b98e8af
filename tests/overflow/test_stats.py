"""`tensor_stats`, against NumPy's float64 arithmetic and ml_dtypes' casts."""

import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lowbit
from lowbit import _core
from lowbit.formats import _BY_DTYPE
from tests import versions
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.processes import hiding

NARROW = [name for name, fmt in _BY_DTYPE.items() if fmt.bits <= 16]
TARGETS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float32"]
COMMON = ["float8_e4m3fn", "float8_e5m2fnuz", "float16", "bfloat16", "float32", "float64"]


def codes(dtype, count=70_001):
    """Every code of a narrow dtype, or random ones of a wide dtype, and each kind of special."""
    kind, bits = dtype_of(dtype), _BY_DTYPE[dtype].bits
    if bits <= 16:
        return np.arange(2**bits).astype(f"uint{8 * kind.itemsize}").view(kind)
    x = np.frombuffer(np.random.default_rng(0).bytes(count * kind.itemsize), kind)
    return np.concatenate([x, np.array([0, -0.0, np.inf, -np.inf, np.nan], kind)])


def expected(x, target=None):
    with np.errstate(all="ignore"):
        wide = np.abs(np.asarray(x).astype(np.float64)).ravel()
        sized = wide[np.isfinite(wide) & (wide > 0)]
        exponents, counts = np.unique(np.frexp(sized)[1] - 1, return_counts=True)
        right = {
            "nan": np.isnan(wide).sum(),
            "inf": np.isinf(wide).sum(),
            "zero": (wide == 0).sum(),
            "absmax": sized.max(initial=0),
            "absmin": sized.min() if sized.size else 0,
            "histogram": dict(zip(exponents.tolist(), counts.tolist())),
        }
        if target is not None:
            cast, fmt = sized.astype(dtype_of(target)).astype(np.float64), _BY_DTYPE[target]
            right["overflow"] = (~np.isfinite(cast)).sum()
            right["underflow"] = (cast == 0).sum()
            right["subnormal"] = ((cast > 0) & (cast < fmt.min_normal)).sum()
            headroom = np.log2(fmt.max) - np.log2(np.float64(right["absmax"]))
            right["headroom"] = pytest.approx(headroom, abs=1e-4)
    return right


def found(stats):
    fields = {name: value for name, value in stats._asdict().items() if value is not None}
    bins = {e: n for e, n in zip(stats.exponents, fields.pop("histogram").tolist()) if n}
    return {"histogram": bins, **{name: value.item() for name, value in fields.items()}}


@pytest.mark.parametrize("dtype", [*NARROW, "float32", "float64"])
def test_every_code_on_every_instruction_set(dtype, isa):
    x = codes(dtype)
    shuffled = np.random.default_rng(1).permutation(np.tile(x, 1 + 40_000 // x.size))
    for target in TARGETS:
        assert found(lowbit.tensor_stats(x, target)) == expected(x, target)
    assert found(lowbit.tensor_stats(shuffled)) == expected(shuffled)


@pytest.mark.parametrize("dtype", [name for name in NARROW if _BY_DTYPE[name].bits <= 8])
def test_each_code_alone(dtype):
    for x in codes(dtype):
        assert found(lowbit.tensor_stats(x, "fp16")) == expected(x, "float16")


def test_frameworks_agree_with_the_oracle(framework, sample):
    if framework.traced and framework.name == "torch":
        versions.require("torch", (2, 13))
    for dtype in sample(COMMON, 1) if framework.traced else COMMON:
        x = codes(dtype)
        fields = framework.run(lambda x: tuple(f[None] for f in lowbit.tensor_stats(x, "e5m2")), x)
        assert found(lowbit.TensorStats(*(f[0] for f in fields))) == expected(x, "float8_e5m2")


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_portable_path_of_each_framework(name, use_isa):
    use_isa("portable")
    for dtype in ("float8_e5m2fnuz", "bfloat16"):
        x = codes(dtype)
        assert found(lowbit.tensor_stats(FRAMEWORKS[name].array(x), "e4m3")) == expected(
            x, "float8_e4m3fn"
        )


def test_the_values_at_each_limit():
    x = np.array([464, np.nextafter(464, 500), 2**-10, 2**-10 * 1.001, 2**-6 - 2**-10])
    stats = lowbit.tensor_stats(x, lowbit.E4M3)
    assert (stats.overflow, stats.underflow, stats.subnormal) == (1, 1, 1)
    assert lowbit.tensor_stats(np.float32([65519, 65520]), "fp16").overflow == 1
    assert lowbit.tensor_stats(np.float32([65504]), "fp16").headroom == 0
    assert lowbit.tensor_stats(np.float32([6.9, 7]), "e2m1").overflow == 1


@given(st.data())
def test_any_strides(data):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=20))
    dtype = data.draw(st.sampled_from(COMMON))
    x = np.random.default_rng(0).choice(codes(dtype, 500), shape)
    x = np.asarray(np.asarray(x)[data.draw(arrays.basic_indices(shape))])
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    x = np.broadcast_to(x, (data.draw(st.integers(1, 3)), *x.shape))
    assert found(lowbit.tensor_stats(x)) == expected(x)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, 3:], np.s_[:, ::2]])
def test_many_threads(index, monkeypatch):
    from lowbit.numpy_backend import _backend

    monkeypatch.setattr(_backend, "THREADS", _core.Threads.new(3))
    x = np.random.default_rng(2).standard_normal((1501, 1001))
    x[700, 4], x[-1, -1] = np.nan, -np.inf
    assert found(lowbit.tensor_stats(x[index], "fp16")) == expected(x[index], "float16")


def test_empty_zero_and_subnormal_arrays(eager_framework):
    for values in ([], [0.0], [np.nan], [1e-44]):
        x = np.float32(values)
        stats = lowbit.tensor_stats(eager_framework.array(x), "fp16")
        assert found(stats) == expected(x, "float16")
    assert lowbit.tensor_stats(eager_framework.array(np.float32([0])), "fp16").headroom == math.inf


def test_integers_bools_and_complex_numbers(eager_framework):
    stats = lowbit.tensor_stats(eager_framework.array(np.int32([0, -70_000])), "fp16")
    assert (stats.zero, stats.absmax, stats.overflow) == (1, 70_000, 1)
    assert lowbit.tensor_stats(eager_framework.array(np.array([True, False]))).zero == 1
    stats = lowbit.tensor_stats(eager_framework.array(np.complex64([complex(3, np.inf)])))
    assert (stats.inf, stats.absmax) == (1, 3)


def test_vmap_and_grad():
    import jax
    import torch

    versions.require("torch", (2, 13))
    x = np.float32([[1, np.inf, 3], [np.nan, -2, 0]])
    for vmap, array in ((jax.vmap, jax.numpy.array), (torch.vmap, torch.tensor)):
        nan, absmax = vmap(lambda row: lowbit.tensor_stats(row)[:4:3], 1)(array(x))
        assert (nan.tolist(), absmax.tolist()) == ([1, 0, 0], [1, 2, 3])
    assert jax.grad(lambda x: x * lowbit.tensor_stats(x).absmax)(-3.0) == 3
    assert not lowbit.tensor_stats(torch.ones(2, requires_grad=True)).absmax.requires_grad


def test_the_result_leaves_jit_and_the_core_runs_inside():
    import jax

    function = jax.jit(lambda x: lowbit.tensor_stats(x, "fp16"))
    x = jax.numpy.array([1e5, 1.0])
    assert function(x).overflow == 1
    assert "lowbit_survey" in function.lower(x).as_text()
    fp4 = jax.numpy.array([-6, 0.5, 0], jax.numpy.float4_e2m1fn)
    assert found(function(fp4)) == expected(fp4, "float16")


def test_sparse_tensors():
    import torch

    x = torch.tensor([[0, math.inf], [0, 2]])
    assert found(lowbit.tensor_stats(x.to_sparse())) == expected(x.numpy())


def test_bad_arguments():
    with pytest.raises(TypeError, match="x must be an array"):
        lowbit.tensor_stats([1.0])
    with pytest.raises(TypeError, match="x must hold floats"):
        lowbit.tensor_stats(np.array(["a"]))
    with pytest.raises(TypeError, match="byte-swapped"):
        lowbit.tensor_stats(np.ones(2, ">f4"))
    with pytest.raises(ValueError, match="unknown format"):
        lowbit.tensor_stats(np.ones(2), "fp15")


def test_numpy_needs_no_framework():
    program = f"""
{hiding("torch", "jax", "matplotlib")}
import lowbit, ml_dtypes, numpy
x = numpy.array([1, 500], ml_dtypes.bfloat16)
print(lowbit.tensor_stats(x, "e4m3").overflow, len(lowbit.compare_formats().rows))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 11\n"


@pytest.mark.parametrize("name", ["torch", "jax", "numpy"])
def test_the_portable_path_sorts_a_large_array_in_pieces(name, use_isa, monkeypatch):
    framework, x = FRAMEWORKS[name], np.geomspace(1e-30, 1e30, 1001, dtype=np.float32)
    use_isa("portable")
    monkeypatch.setattr("lowbit.overflow._survey.CHUNK", 250)
    xp = lowbit.backend_of(framework.array(x)).xp
    sizes, sort = [], xp.sort
    monkeypatch.setattr(xp, "sort", lambda x, **how: sizes.append(x.shape[0]) or sort(x, **how))
    stats = lowbit.tensor_stats(framework.array(x))
    counts = np.bincount(np.frexp(x)[1] - 1 - stats.exponents[0], minlength=len(stats.exponents))
    assert np.asarray(stats.histogram).tolist() == counts.tolist()
    assert max(sizes) == 250
