"""Schemes that suit an array badly warn, and ordinary use does not."""

import jax
import numpy as np
import pytest
import torch

from lowbit import Scheme, fake_quantize, quantize
from tests.quantization.reference import NAMED, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NO_GLOBAL_SCALE = Scheme("e2m1", 16, "e4m3")


@pytest.mark.parametrize("function", [quantize, fake_quantize])
@pytest.mark.parametrize("scheme", NAMED[1:])
def test_a_convolution_weight_warns(function, scheme):
    for shape, held in [
        ((8, 4, 1, 1), "one element"),
        ((256, 4, 1), "(one|4) "),
        ((16, 8, 3, 3), "[39]"),
    ]:
        with pytest.warns(UserWarning, match=f"blocks of {scheme} hold {held}") as caught:
            function(weights(shape), scheme)
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("function", [quantize, fake_quantize])
def test_blocks_below_the_scales_range_warn(eager_framework, function):
    x = weights((4, 32))
    x[2, 16:] = 1e-5
    with pytest.warns(UserWarning, match="too small .* global_scale=True") as caught:
        function(eager_framework.array(x), NO_GLOBAL_SCALE)
    assert [each.filename for each in caught] == [__file__]


def test_ordinary_use_is_silent():
    for scheme in NAMED:
        for shape in [(1,), (1, 1), (2, 3), (4, 1, 64), (512, 8), (0, 1), (2, 3, 5), (32, 32, 8)]:
            quantize(weights(shape) * 1e-5, scheme)
        fake_quantize(weights((1, 64)), scheme, axis=0)
        fake_quantize(weights((8, 64, 1, 1)), scheme, axis=1)
    quantize(weights((16, 8, 3, 3)), Scheme("e4m3", 3))
    quantize(weights((8, 4, 1, 1)), "fp8")
    x = weights((256, 256)) * 0.02
    x[0], x[1, 0], x[2, 0] = 0, np.nan, np.inf
    quantize(x, NO_GLOBAL_SCALE)


def test_traced_functions_warn_of_shapes_and_still_compile():
    def function(x):
        return quantize(x, NO_GLOBAL_SCALE).dequantize() + fake_quantize(x, "fp8_row")

    x = weights((8, 4, 1, 1))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for run in (lambda: compiled(torch.tensor(x)), lambda: jax.jit(function)(x)):
        with pytest.warns(UserWarning, match="one element"):
            np.testing.assert_allclose(run(), 2 * x, rtol=0.2)


def test_an_exported_program_gains_no_bound_on_its_sizes():
    class Model(torch.nn.Module):
        def forward(self, x):
            return fake_quantize(x, NO_GLOBAL_SCALE)

    x, sizes = torch.tensor(weights((3, 4, 50))), torch.export.dims("a", "b", "c")
    program = torch.export.export(Model(), (x,), dynamic_shapes=[sizes]).module()
    assert torch.equal(program(x[:2, :, :5]), Model()(x[:2, :, :5]))
