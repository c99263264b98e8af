"""PyTorch's own operator samples give on STensors what they give on Tensors."""

import functools
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lowbit import STensor, stabilize, stensor

pytestmark = pytest.mark.filterwarnings("ignore")

UNDEFINED_VALUES = "empty", "new_empty"
# torch itself runs these on CUDA only, so there is nothing to compare with.
NEED_CUDA = "jiterator_"
# Here torch's own float32 result is the less accurate, or the noise of a cancellation.
LOOSE = {"matrix_exp", "logcumsumexp", "linalg.householder_product"}
LOOSE |= {"native_layer_norm", "nn.functional.layer_norm"}
# Its gradient jumps at the edge of a cell, and float32 puts some points on the wrong side of one.
IN_FLOAT64 = {"grid_sampler_3d"}


def lift(x):
    dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
    if dense and (x.is_floating_point() or x.is_complex()):
        return stensor(x.detach()).requires_grad_(x.requires_grad)
    return x


def differentiable(nest):
    return [x for x in tree_leaves(nest) if isinstance(x, torch.Tensor) and x.requires_grad]


def result(form, operator, sample, arguments):
    torch.manual_seed(0)
    first, args, kwargs = arguments
    found = (operator.inplace_variant if form == "in place" else operator)(first, *args, **kwargs)
    if form != "gradient":
        return first if form == "in place" else found
    outputs = differentiable(sample.output_process_fn_grad(found))
    seeds = [
        torch.rand(x.shape, dtype=x.dtype if x.is_complex() else None).to(x.dtype) for x in outputs
    ]
    return torch.autograd.grad(outputs, differentiable(arguments), seeds, allow_unused=True)


def expected_refusal(form, operator, sample):
    """The error that STensors must raise, and its words. Any other exception fails the test."""
    if operator.full_name == "as_strided.partial_views" and "storage_offset" in sample.kwargs:
        # It may read outside a slice, and an STensor holds a copy of the slice alone.
        return ValueError, "a copy of part of a tensor"
    if form == "in place" and operator.name == "float_power":
        # As in torch: the result is float64, and so can't be written to float32.
        return RuntimeError, "requires dtype Double"
    if form == "in place" and sample.broadcasts_input:
        # As in torch: the result is larger than what it is written to. torch lets a few such pass.
        try:
            operator.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)
        except RuntimeError:
            return RuntimeError, None
    return None


def check(form, operator, sample):
    arguments = sample.input, sample.args, sample.kwargs
    lifted = tree_map(lift, arguments)
    if refusal := expected_refusal(form, operator, sample):
        with pytest.raises(refusal[0], match=refusal[1]):
            result(form, operator, sample, lifted)
        return
    if operator.name in IN_FLOAT64:
        arguments = tree_map_only(torch.Tensor, torch.Tensor.double, arguments)
    if form == "in place":
        arguments = sample.input.clone(), *arguments[1:]
    wanted = result(form, operator, sample, arguments)
    found = result(form, operator, sample, lifted)
    found = tree_map(lambda x: x.to_array() if isinstance(x, STensor) else x, found)
    if operator.name.startswith(UNDEFINED_VALUES):
        found, wanted = found.to("meta"), wanted.to("meta")
    if operator.name in IN_FLOAT64:
        wanted = tree_map_only(torch.Tensor, torch.Tensor.float, wanted)
    tolerance = 1e-2 if operator.name in LOOSE else 1e-4
    torch.testing.assert_close(found, wanted, equal_nan=True, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "form",
    ["result", *(pytest.param(n, marks=pytest.mark.whole) for n in ("in place", "gradient"))],
)
def test_operator_samples(form, sample):
    from torch.testing._internal.common_methods_invocations import op_db

    operators = [each for each in op_db if torch.float32 in each.supported_dtypes("cpu")]
    if form == "in place":
        operators = [each for each in operators if each.inplace_variant]
    if form == "gradient":
        operators = [o for o in operators if o.supports_autograd and "sparse" not in o.name]
    operators = [each for each in operators if not each.name.startswith(NEED_CUDA)]
    assert len(operators) > 100
    faults = {}
    for operator in sample(operators, 100):
        torch.manual_seed(0)
        samples = operator.sample_inputs("cpu", torch.float32, requires_grad=form == "gradient")
        samples = list(samples)
        if form == "gradient":  # Some samples of `normal` are made of numbers alone.
            samples = [x for x in samples if differentiable((x.input, x.args, x.kwargs))]
        for each in sample(samples[:: 1 + len(samples) // 20], 3, whole=6):
            try:
                check(form, operator, each)
            except (Exception, pytest.fail.Exception) as error:  # To list them all at the end.
                faults[operator.full_name] = f"{type(error).__name__}: {str(error)[:300]}"
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())


@pytest.mark.whole
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_operator_samples_under_stabilize(dtype):
    """They are closed over, so the mode alone makes the STensors."""
    from torch.testing._internal.common_methods_invocations import op_db

    faults = {}
    for operator in op_db:
        skipped = operator.name.startswith((NEED_CUDA, *UNDEFINED_VALUES, "as_strided"))
        if skipped or dtype not in operator.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        for each in list(itertools.islice(operator.sample_inputs("cpu", dtype), 4))[-1:]:
            run = functools.partial(result, "result", operator, each)
            run = functools.partial(run, (each.input, each.args, each.kwargs))
            try:
                wanted = run()
                found = tree_map_only(STensor, STensor.to_array, stabilize(run)())
                torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-2, atol=1e-2)
            except Exception as error:
                faults[operator.full_name] = f"{type(error).__name__}: {str(error)[:300]}"
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
