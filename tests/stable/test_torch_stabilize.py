"""Every way in which a float can be made under `stabilize`, or leave it, in torch."""

import math
import warnings

import mpmath
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowbit
from lowbit import STensor, stabilize, stensor
from tests.stable.values import assert_near, exact, two_to

TINY = 2.0**-200


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager")


# Each is a function of the integers [0, 200], with its two values.
MADE = {
    "power": (lambda n: 0.5**n, [1, TINY]),
    "torch.pow": (lambda n: torch.pow(0.5, n), [1, TINY]),
    "base": (lambda n: (n + 1) ** -100.0, [1, mpmath.mpf(201) ** -100]),
    "exp": (lambda n: n.exp(), [1, mpmath.exp(200)]),
    "sigmoid": (lambda n: torch.sigmoid(-n), [0.5, mpmath.exp(-200)]),
    "erfc": (lambda n: torch.special.erfc(n), [1, mpmath.erfc(200)]),
    "times": (lambda n: n * TINY, [0, 200 * TINY]),
    "mask": (lambda n: TINY * (n > 0), [0, TINY]),
    "over": (lambda n: TINY / (n + 1), [TINY, TINY / 201]),
    "where": (lambda n: torch.where(n > 0, TINY, 1.0), [1, TINY]),
    "where of integers": (lambda n: n.where(n > 0, TINY), [TINY, 200]),
    "prod": (lambda n: n.expand(40, 2).prod(0, dtype=torch.float32), [0, mpmath.mpf(200) ** 40]),
    "softmax": (lambda n: n.softmax(0, dtype=torch.float32), [mpmath.exp(-200), 1]),
    "half": (lambda n: (n * 1024).half(), [0, 204800]),
    "out": (lambda n: torch.exp(n, out=torch.empty(2)), [1, mpmath.exp(200)]),
    "logspace": (lambda n: torch.logspace(0, -500, 2), [1, mpmath.mpf(10) ** -500]),
    "linspace": (lambda n: torch.linspace(0, TINY, 2), [0, TINY]),
    "arange": (lambda n: torch.arange(0, 2 * TINY, TINY), [0, TINY]),
    "tensor": (lambda n: torch.tensor([1, TINY]), [1, TINY]),
    "complex": (lambda n: torch.tensor([1, TINY * 1j]).imag, [0, TINY]),
    "full": (lambda n: torch.full((2,), fill_value=TINY), [TINY, TINY]),
    "full_like": (lambda n: torch.full_like(n, TINY, dtype=torch.float32), [TINY, TINY]),
    "new_tensor": (lambda n: n.float().new_tensor([1, TINY]), [1, TINY]),
    "new": (lambda n: n.float().new([1, TINY]), [1, TINY]),
    "fill_": (lambda n: torch.empty(2).fill_(TINY), [TINY, TINY]),
    "numpy": (lambda n: torch.as_tensor(np.array([1, TINY]), dtype=torch.float32), [1, TINY]),
    "from_numpy": (lambda n: torch.from_numpy(np.array([1, TINY])).float(), [1, TINY]),
    "list": (lambda n: torch.tensor([[TINY, n[1].exp()]])[0], [TINY, mpmath.exp(200)]),
}


@pytest.mark.parametrize("name", MADE)
def test_floats_made_from_integers_and_literals(name):
    function, wanted = MADE[name]
    found = stabilize(function)(torch.tensor([0, 200]))
    assert isinstance(found, STensor)
    assert found.dtype is (torch.float16 if name == "half" else torch.float32)
    assert_near(found, wanted, 1e-5)


def test_they_are_made_under_the_compiler_too(sample):
    names = ["power", "where", "logspace", "prod", "tensor", "mask"]
    names = sample(names, 3)
    found = compiled(stabilize(lambda n: [MADE[name][0](n) for name in names]))(
        torch.tensor([0, 200])
    )
    for name, values in zip(names, found):
        assert_near(values, MADE[name][1], 1e-5)


def test_draws_keep_their_stream_and_their_scale():
    def draws(n):
        torch.manual_seed(0)
        return torch.rand_like(n, dtype=torch.float32), torch.normal(0, 1e-5, (2,)), torch.rand(2)

    n = torch.arange(3)
    assert all(map(torch.equal, stabilize(draws)(n), draws(n)))
    assert 0 < stabilize(lambda: torch.normal(0, TINY, ()).abs())().item() < 10 * TINY
    with pytest.raises(OverflowError, match="log_normal"):
        stabilize(lambda: torch.empty(3).log_normal_(-500, 1))()


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].exp()


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


def saving_nothing(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def attend(x):
    return nn.functional.scaled_dot_product_attention(x, x, x)


def hooked(w):
    y, logs = w * 1, w.detach()
    y.register_hook(lambda grad: grad * logs.exp() / logs.exp())
    y.register_hook(lambda grad: grad.to_array())
    return y.exp()


RECOMPUTED = {
    "hook": hooked,
    "function": Exp.apply,
    "attention": lambda w: saving_nothing(lambda: attend(w.exp().view(2, 1, 1, 1)).view(2)),
    "reentrant": lambda w: reentrant(torch.exp, w),
    "checkpoint": lambda w: saving_nothing(torch.exp, w),
    "closure in a checkpoint": lambda w: saving_nothing(lambda x: x * w.exp(), torch.ones(2)),
    "function in a checkpoint": lambda w: saving_nothing(lambda: Exp.apply(w) * 2),
    "nested": lambda w: reentrant(lambda x: saving_nothing(Exp.apply, x), w),
    "nested checkpoints": lambda w: saving_nothing(
        lambda: saving_nothing(torch.exp, w).sqrt() ** 2
    ),
}


@pytest.mark.parametrize("name", RECOMPUTED)
@pytest.mark.parametrize("inside", [False, True])
def test_what_runs_again_in_the_backward_pass(name, inside):
    w = torch.tensor([-200.0, -201], requires_grad=True)
    if inside:
        stabilize(lambda: RECOMPUTED[name](w).sum().log().backward())()
    else:
        stabilize(lambda: RECOMPUTED[name](w))().sum().log().backward()
    assert type(w.grad) is torch.Tensor
    assert w.grad.tolist() == pytest.approx([0.7311, 0.2689], abs=1e-4)


def test_code_outside_is_not_stabilized_in_its_backward_pass():
    kinds = []

    class Outside(Exp):
        @staticmethod
        def backward(ctx, grad):
            kinds.append(type(torch.ones(1)))
            return Exp.backward(ctx, grad)

    def partly(x):
        kinds.append(type(x.sin()))
        return stabilize(torch.exp)(x.sin()).sum()

    saving_nothing(partly, Outside.apply(torch.ones(2, requires_grad=True))).backward()
    assert kinds == [torch.Tensor] * 3


def test_a_gradient_taken_inside_keeps_its_scale():
    w = torch.tensor([-200.0], requires_grad=True)
    (found,) = stabilize(lambda: torch.autograd.grad(w.exp().sum(), w))()
    assert_near(found, [mpmath.exp(-200)], 1e-6)


def test_a_vectorized_jacobian():
    def function(x):
        return stensor(x).exp().cumsum(0).log()

    x, jacobian = torch.tensor([-200.0, -201]), torch.autograd.functional.jacobian
    wanted = torch.tensor([[1, 0], [0.7311, 0.2689]])
    outside = jacobian(function, x, vectorize=True)
    inside = stabilize(lambda x: jacobian(function, x, vectorize=True))(x).to_array()
    torch.testing.assert_close([outside, inside], [wanted] * 2, atol=1e-4, rtol=0)
    with pytest.raises(TypeError, match="jacrev"):
        jacobian(lambda x: function(x).to_array(), x, vectorize=True)


@pytest.mark.parametrize(
    "leave", [float, complex, int, np.asarray, lambda x: x.item(), lambda x: x.tolist()]
)
def test_a_value_leaves_only_if_it_fits(leave):
    assert stabilize(lambda x: leave(x.exp()))(torch.tensor(0.0)) == 1
    with pytest.raises(OverflowError):
        stabilize(lambda x: leave(x.exp()))(torch.tensor(1000.0))


def test_it_can_be_printed_whatever_it_is():
    shown = stabilize(lambda x: (f"{x.exp():.2e}", repr(x.exp())))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert shown(torch.tensor(1000.0))[0] == "1.97e+434"


def centred(x):
    return x - x.data.max()


def test_what_data_is():
    x = torch.tensor([8.0, 3])
    with pytest.warns(UserWarning, match=r'stabilize.py:\d+ .*"value".*"mantissa"') as caught:
        assert stabilize(centred)(x).tolist() == [7.5, 2.5]
    assert caught[0].lineno == centred.__code__.co_firstlineno + 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert stabilize(centred, data="mantissa")(x).tolist() == [7.5, 2.5]
        assert stabilize(centred, data="value")(x).tolist() == [0, -5]
        assert stabilize(stabilize(centred), data="value")(x).tolist() == [0, -5]
        assert stensor(x).data.tolist() == [0.5, 0.1875]
    for name in ("scale", "exponent"):
        with pytest.raises(AttributeError, match=f'no {name} under stabilize.data="value"'):
            stabilize(lambda x, name=name: getattr(x, name), data="value")(x)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_data_is_the_value_under_the_compiler(fullgraph):
    def function(x):
        if not fullgraph:
            torch._dynamo.graph_break()
        return centred(x * 1)

    found = compiled(stabilize(function, data="value"), fullgraph)(torch.tensor([8.0, 3]))
    assert found.tolist() == [0, -5]


@pytest.mark.parametrize("make", [torch.clone, stensor])
def test_the_compiler_leaves_the_mantissas_to_python(make):
    x = make(torch.tensor([8.0, 3]))
    assert compiled(stabilize(centred, data="mantissa"), fullgraph=False)(x).tolist() == [7.5, 2.5]
    assert compiled(stabilize(centred, data="value"))(x).tolist() == [0, -5]
    with pytest.raises(RuntimeError, match="cannot trace an STensor's data, scale"):
        compiled(lambda s: s.scale + 1)(stensor(x))


def test_writes_to_data_land():
    def function(x):
        y = x.exp()
        y.data.mul_(TINY)
        y.data[0] = 5
        x.data += 1
        z = torch.zeros(2)
        z.data = outside
        return y, z

    x, outside = torch.zeros(2, requires_grad=True), torch.ones(2)
    y, z = stabilize(function, data="value")(x)
    assert (y.tolist(), z.tolist(), x.tolist()) == ([5, TINY], [1, 1], [1, 1])


def test_strict_refuses_what_has_no_rule():
    x = torch.ones(2, requires_grad=True)
    for function in (torch.sin, lambda x: x.clone().sin_(), stabilize(torch.sin)):
        with pytest.raises(OverflowError, match=r"aten\.sin.*strict"):
            stabilize(function, strict=True)(x)
    with pytest.raises(Exception, match=r"aten\.sin.*strict"):
        compiled(stabilize(lambda x: x.sin(), strict=True))(x)
    assert stensor(x).sin().shape == (2,)
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Softmax(0))
    stabilize(lambda x: model(x * torch.rand(2))[x.long()].sum().backward(), strict=True)(x)
    assert x.grad.isfinite().all()


def test_a_lost_result_is_an_error_or_nan():
    special, far = torch.special, stensor(torch.tensor([2.0, 2000], dtype=torch.float64))
    points = STensor(torch.eye(2), -600)
    for name, call in [
        ("zeta", lambda: special.zeta(far, 2)),
        ("airy_ai", lambda: special.airy_ai(far)),
        ("polygamma", lambda: torch.polygamma(50, far**20)),
        ("polygamma_", lambda: (far**20).polygamma_(50)),
        ("hermite", lambda: special.hermite_polynomial_h(far, 100)),
        ("cdist", lambda: torch.cdist(points, points)),
    ]:
        with pytest.raises(OverflowError, match=f"{name}.* results do not fit"):
            call()
    assert compiled(lambda x: special.zeta(x, 2))(far).isnan().tolist() == [False, True]


def test_exact_zeros_and_poles_are_no_loss():
    x = torch.tensor([-4.0, -1, 0, 1, 2, 4])
    functions = [torch.lgamma, torch.digamma, torch.erfinv, torch.sin, nn.Hardswish()]
    functions += [lambda x: x % 2, lambda x: x.polygamma(2), lambda x: torch.special.zeta(x, 2)]
    functions += [lambda x: torch.cdist(x[:, None], x[:, None]), nn.Softshrink(2)]
    functions += [lambda x: nn.functional.interpolate(x[None, None] * 1e-30, 11, mode="linear")]
    for function in functions:
        torch.testing.assert_close(stabilize(function)(x).to_array(), function(x), equal_nan=True)


def test_an_unknown_operator_warns_until_it_has_a_rule():
    @torch.library.custom_op("lowbit_tests::power", mutates_args=())
    def power(x: torch.Tensor, count: int = 2) -> torch.Tensor:
        return x**count

    power.register_fake(lambda x, count=2: torch.empty_like(x))
    power.register_autograd(
        lambda ctx, grad: (grad * 2 * ctx.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    s = stensor(torch.tensor([0, 2.0**-100]))
    with pytest.warns(RuntimeWarning, match="lowbit_tests.power.*register_scale_rule"):
        power(s)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert power(s * 2.0**100).tolist() == [0, 1]
        lowbit.register_scale_rule(power, lambda x, count: x**count)
        assert_near(stabilize(power, strict=True)(s), [0, TINY], 0)
        assert_near(compiled(lambda x: power(x, 3))(s), [0, two_to(-300)], 0)
        lowbit.register_scale_rule(
            torch.ops.lowbit_tests.power, lambda x: STensor(power(x.data), 2 * x.scale)
        )
        stabilize(lambda x: power(x).sum().log(), data="value")(s.requires_grad_()).backward()
        assert_near(s.grad, [0, two_to(101)], 0)


def test_a_rule_for_one_of_torchs_operators(monkeypatch):
    from lowbit.torch_backend._stable import _user_rules

    monkeypatch.setattr(_user_rules, "RULES", {})
    lowbit.register_scale_rule(
        torch.tan,
        lambda x: torch.where(x.abs() < 1e-60, x, torch.where(x.abs() < 1e-60, 0, x).tan()),
    )
    s = STensor(torch.ones(2), torch.tensor([0, -5000]))
    wanted = [math.tan(1), two_to(-5000)]
    for found in (s.tan(), s.clone().tan_(), torch.tan(s, out=s.clone())):
        assert_near(found, wanted, 1e-7)
    for op, words in [(torch.ops.aten.einsum, "other operators"), (torch.mul, "replaced")]:
        with pytest.raises(ValueError, match=words):
            lowbit.register_scale_rule(op, abs)


def test_lowbits_own_functions_work_inside():
    outside = torch.tensor([3.0, 4])

    def function(x):
        found = lowbit.tensor_stats(x.exp(), "fp16"), lowbit.tensor_stats(outside)
        assert not lowbit.detect_overflow([x.exp(), outside])
        return (
            found[0].overflow,
            found[1].absmax,
            lowbit.safe_norm(outside),
            lowbit.safe_sum(x.exp()),
        )

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        *found, total = stabilize(function)(torch.tensor([0.0, 1000]))
    assert [x.item() for x in found] == [1, 4, 5]
    assert_near(total, mpmath.exp(1000), 1e-6)


@pytest.mark.whole
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compiled_16_bit_mantissa_that_rounds_up_to_one(dtype):
    s = stensor(torch.tensor([1.4140625], dtype=dtype))
    torch.compiler.reset()
    square = torch.compile(lambda s: s * s, fullgraph=True)(s)
    assert square == 2
    assert_near(square, exact(s * s), 0)
