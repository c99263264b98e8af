"""`detect_overflow`: its answer and its warnings."""

import array
import dataclasses
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lowbit
from lowbit import detect_overflow, quantize, stensor, tensor_stats
from tests.frameworks import dtype_of
from tests.versions import require

DTYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz", "float16", "bfloat16", "float32"]


@pytest.fixture
def warned(caplog):
    def since_last_asked():
        jax.effects_barrier()
        messages = [record.message for record in caplog.records if record.name == "lowbit"]
        caplog.clear()
        return messages

    return since_last_asked


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_bad_element_anywhere(dtype, isa):
    for size in (1, 63, 64, 65, 20_001):
        x = np.ones(size, dtype_of(dtype))
        assert detect_overflow(x) is False
        for place in {0, size // 2, size - 1}:
            for bad in (math.nan, math.inf, -math.inf):
                spoiled = x.copy()
                spoiled[place] = bad
                assert detect_overflow(spoiled) is True


def test_the_warnings(eager_framework, warned):
    x = eager_framework.array(np.float16([1, 100, -2000, math.inf, math.nan]))
    assert detect_overflow(x, "h", thresholds=(1000, 100, 0.5)) is True
    assert warned() == ["h has nans", "h has inf", "h: n1000=2", "h: n100=3", "h: n0.5=4"]
    assert detect_overflow(x[:3], "h", thresholds=[2000, 2000.5]) is False
    assert warned() == ["h: n2000=1"]


def test_traced_programs_warn_at_each_run(framework, warned):
    check = framework.prepare(lambda x: detect_overflow([x, x + 1], "h", thresholds=[10]))
    for _ in range(2):
        assert not check(framework.array(np.float32([1, 2])))
        assert warned() == []
        assert check(framework.array(np.float32([9, math.nan])))
        assert warned() == ["h has nans", "h: n10=1"]


def test_a_dropped_result_still_warns_under_jit_and_grad(warned):
    def loss(x):
        detect_overflow(x, "x")
        return x.sum()

    assert jax.jit(jax.grad(loss))(jnp.array([math.inf])) == 1
    assert warned() == ["x has inf"]


def test_vmap_answers_for_each_example():
    rows = [[1, 2], [math.inf, 0]]
    assert jax.vmap(detect_overflow)(jnp.array(rows)).tolist() == [False, True]
    assert torch.vmap(detect_overflow)(torch.tensor(rows)).tolist() == [False, True]


def test_nests():
    @dataclasses.dataclass
    class State:
        step: int
        moments: dict

    state = State(3, {"m": (torch.ones(2), None, "name", jax.random.key(0)), "v": [np.int8([1])]})
    state.moments["itself"] = state
    assert not detect_overflow(state)
    state.moments["v"].append(math.nan)
    assert detect_overflow(state)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert not detect_overflow(model)
    model[0].bias.data[1] = math.inf
    assert detect_overflow(model)
    assert detect_overflow(model.parameters())
    assert not detect_overflow([])
    assert not detect_overflow(torch.empty(0, 3))
    assert detect_overflow(torch.tensor([complex(0, math.nan)]))


def test_a_modules_bad_arrays_are_named(warned):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].bias.data[1] = model[1].running_var[0] = math.inf
    assert detect_overflow(model, "m")
    assert warned() == ["m has inf", "m: in 0.bias, 1.running_var"]
    stats = tensor_stats(model, "fp16")
    assert list(stats) == [name for name in model.state_dict() if "batches" not in name]
    assert [name for name, each in stats.items() if each.inf] == ["0.bias", "1.running_var"]


def test_those_of_flax_too(warned):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.bias = nnx.Param(jnp.array([0, math.nan]))
    assert detect_overflow(model, "m")
    assert warned()[1].startswith("m: in bias")
    assert [int(each.nan) for _, each in sorted(tensor_stats(model).items())] == [1, 0]
    assert list(tensor_stats({"params": {"w": jnp.ones(2)}, "step": 3})) == ["params.w"]


def test_the_settings_of_a_module_are_not_its_values(warned):
    model = torch.nn.Sequential(torch.nn.Linear(128, 2), torch.nn.LPPool1d(math.inf, 2))
    assert not detect_overflow({"model": model, "loss": 500.0}, "m", thresholds=[100])
    assert warned() == ["m: n100=1"]


def test_leaves_that_cannot_overflow():
    gradients = jax.grad(lambda pair: pair[0] * pair[1], allow_int=True)((1.0, 2))
    assert not detect_overflow([gradients, 2**2000, Fraction(1, 3), np.array(["name"])])


def test_arrays_of_other_libraries_are_not_skipped():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return np.array([math.nan])

    assert detect_overflow([Foreign()])
    assert detect_overflow([array.array("f", [math.inf])])


@pytest.mark.parametrize("make", [torch.tensor, jnp.array])
def test_an_stensor_beyond_its_dtype(make, warned):
    s = stensor(make([1e30, -1e30, 1e-30, 2.0, 0.0])) ** 3
    assert detect_overflow({"s": s}, "s", thresholds=[5, 1e38]) is False
    assert warned() == ["s: n5=3", "s: n1e+38=2"]
    assert detect_overflow(1 / s, "s") is True
    assert warned() == ["s has inf"]


@pytest.mark.parametrize("scheme", ["fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_a_quantized_tensor_is_read_by_its_values(scheme, warned):
    x = np.ones((2, 32), np.float32)
    assert not detect_overflow(quantize(x, scheme), thresholds=[2])
    assert warned() == []
    x[1, 3] = math.nan
    assert detect_overflow([quantize(x, scheme)])


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4", "nvfp4"])
def test_a_packed_model_is_read_by_its_values(scheme, warned):
    model = torch.nn.Sequential(torch.nn.Linear(32, 2), torch.nn.Linear(2, 2))
    model[0].weight.data[1, 3], model[1].weight.data[0, 0] = math.nan, 6
    lowbit.torch_backend.quantize_model(model, scheme)
    for _ in ("before its first call", "and after"):
        assert detect_overflow(model, "m")
        assert warned() == ["m has nans", "m: in 0.weight"]
        stats = tensor_stats(model)
        assert list(stats) == ["0.weight", "0.bias", "1.weight", "1.bias"]
        assert stats["1.weight"].absmax == pytest.approx(6)
        model(torch.ones(32))


def test_a_packed_flax_model_too(warned):
    require("flax", (0, 12))
    from flax import nnx

    model = nnx.Linear(32, 2, rngs=nnx.Rngs(0))
    model.kernel[3, 1] = math.nan
    lowbit.jax_backend.quantize_model(model, "mxfp4")
    assert detect_overflow(model, "m")
    assert warned() == ["m has nans", "m: in kernel"]
    assert {name: int(each.nan) for name, each in tensor_stats(model).items()}["kernel"] == 32


def test_a_flax_module():
    from flax import nnx

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    assert not detect_overflow(model)
    model.bias[...] = jnp.array([0, math.nan])
    assert detect_overflow(model)
    assert detect_overflow(nnx.state(model))


def test_bad_arguments():
    with pytest.raises(TypeError, match="var must be an array"):
        detect_overflow("loss")
    with pytest.raises(TypeError, match="ctx must be a string"):
        detect_overflow(np.ones(1), 3)
    with pytest.raises(TypeError, match="thresholds must be a sequence"):
        detect_overflow(np.ones(1), thresholds=100)
    with pytest.raises(ValueError, match="0 or more"):
        detect_overflow(np.ones(1), thresholds=[-1])
