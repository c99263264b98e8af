"""What `watch` reports, in both frameworks. Programs are in float16 unless they say otherwise."""

import itertools
import math

import numpy as np
import pytest

import lowbit
from tests.overflow.watching import NAMESPACES, line_of, listed

INF = math.inf
LOWEST = -65504.0


@pytest.fixture(params=NAMESPACES)
def xp(request):
    return NAMESPACES[request.param]


@pytest.mark.parametrize(
    ("program", "a", "b", "detail"),
    [
        (lambda _, a, b: a / b, 0, 0, "0/0"),
        (lambda _, a, b: a / b, INF, INF, "inf/inf"),
        (lambda _, a, b: a * b, 0, INF, "0 * inf"),
        (lambda _, a, b: a - b, INF, INF, "inf - inf"),
        (lambda _, a, b: a * INF + b, 0, 0, "0 * inf"),
        (lambda xp, a, b: xp.sqrt(a - b), 1, 2, "a negative argument"),
        (lambda xp, a, b: xp.log(a - b), 1, 2, "a negative argument"),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_nan_is_named_with_its_cause(xp, program, a, b, detail, dtype):
    report = xp.report(program, [a], [b], dtype=dtype)
    assert listed(report) == [("nan", True)]
    assert report.first.detail == detail
    assert detail in str(report)


def rms_norm(xp, x):
    squares = x * x
    return x * xp.rsqrt(squares.mean())


def test_an_overflow_that_ends_in_zeros_is_harmful(xp):
    result, report = lowbit.watch(rms_norm)(xp, xp.make([300, 300]))
    assert result.tolist() == [0, 0]
    assert listed(report) == [("overflow", True)]
    event = report.first
    assert (event.op, event.phase, event.step, event.module) == ("mul", "forward", None, "")
    assert (event.magnitude, event.count, event.share, event.format) == (90000, 2, 1, "fp16")
    assert event.source == line_of(rms_norm, "x * x")
    assert "rsqrt" in str(report)


def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.79788 * (x + 0.044715 * x**3)))


def buckets(xp, x, guard):
    large = xp.cast(xp.log(x / 8) * 3, "int32") + 8
    return xp.where(x < guard, xp.cast(x, "int32"), xp.clip(large, None, 15))


HARMFUL = {
    "clamp near the top": (lambda xp, x: xp.clip(x + x, None, 64000), [40000], "add"),
    "clamp of the top itself": (lambda xp, x: xp.clip(x + x, None, 64000), [65504], "add"),
    "clamp near the bottom": (lambda xp, x: xp.clip(x + x, -64000, None), [-40000], "add"),
    "nan_to_num": (lambda xp, x: xp.nan_to_num(x + x), [40000], "add"),
    "divisor": (lambda xp, x: x / xp.sqrt(x * x), [300], "mul"),
    "reciprocal": (lambda xp, x: 1 / (x * x), [300], "mul"),
    "tanh, scaled back first": (lambda xp, x: xp.tanh(x * x / 60000), [300], "mul"),
    "taken branch": (lambda xp, x: xp.where(x > 0, x * x, x), [300], "mul"),
    "cast to integers": (lambda xp, x: xp.cast(x * x, "int32"), [300], "mul"),
    "argmax": (lambda xp, x: xp.argmax(x * x), [300, 400], "mul"),
    "argmax of two below": (lambda xp, x: xp.argmax(-(x * x)), [301, 300], "mul"),
    "argsort": (lambda xp, x: xp.argsort(x * x), [301, 300, 1], "mul"),
    "argsort of two below": (lambda xp, x: xp.argsort(-(x * x)), [300, 301, 1], "mul"),
    "exp of a difference": (lambda xp, x: xp.exp(65000 - x * x + 530), [256], "mul"),
    "relu of a difference": (lambda xp, x: xp.relu(60000 - x * x + 60000), [300], "mul"),
    "tanh of a matrix product": (lambda xp, x: xp.tanh((x * x) @ (x * 1e-4 / 3e4)), [300], "mul"),
    "tanh, some scaled back": (lambda xp, x: xp.tanh(x * x * (1 / x) ** 2), [300, 1], "mul"),
    "comparison of two": (lambda xp, x: (x * x) < (x * x + 1), [300], "mul"),
    "softmax": (lambda xp, x: xp.softmax(x * x), [300, 1], "mul"),
    "hidden, then summed": (lambda xp, x: xp.rsqrt(x * x).sum() > 0, [300, 1], "mul"),
    "upcast afterwards": (lambda xp, x: xp.cast(x * x, "float32") / 1e6, [300], "mul"),
    "beside a mask": (lambda xp, x: x + x[1], [-INF, 40000], "add"),
    "large constant": (lambda xp, x: x * 1e5, [1], "mul"),
    "exp": (lambda xp, x: xp.exp(x) / xp.exp(x).sum(), [12, 1], "exp"),
    "in a nest": (lambda xp, x: {"a": [(x, x * x)]}, [300], "mul"),
    "kept slice": (lambda xp, x: (x * x)[:1], [300, 1], "mul"),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_harmful_overflows(xp, name):
    program, values, op = HARMFUL[name]
    first = xp.report(program, values).first
    assert (first.kind, first.op) == ("overflow", op)


HARMLESS = {
    "gelu": (gelu, [50, -50, 1]),
    "gelu of thousands": (gelu, [5000, -50, 1]),
    "sigmoid": (lambda xp, x: xp.sigmoid(x * x), [300]),
    "sigmoid by hand": (lambda xp, x: 1 / (1 + xp.exp(-x)), [-20, 1]),
    "silu by hand": (lambda xp, x: x / (1 + xp.exp(-x)), [-20, 1]),
    "gaussian": (lambda xp, x: xp.exp(-(x * x)), [300, 1]),
    "relu": (lambda xp, x: xp.relu(x * 4), [-20000, 10000]),
    "clamp far below": (lambda xp, x: xp.clip(x * x, None, 6), [300]),
    "branch not taken": (lambda xp, x: xp.where(x < 200, x * x, x), [300, 1]),
    "comparison": (lambda xp, x: x * x > 100, [300]),
    "checked": (lambda xp, x: xp.isfinite(x * x), [300]),
    "sliced away": (lambda xp, x: (x * x)[1:], [300, 1]),
    "sliced away, then used": (lambda xp, x: (x * x)[1:] + 1, [300, 1]),
    "two masks": (lambda xp, x: xp.softmax(x + x), [LOWEST, 1]),
    "two masks, clamped": (lambda xp, x: xp.softmax(xp.clip(x + x, LOWEST, None)), [LOWEST, 1]),
    "argmax beside one": (lambda xp, x: xp.argmax(-(x * x)), [300, 1]),
    "argmax beside -1e9": (lambda xp, x: xp.argmax(x * 4e4), [-25000, -25000, 1]),
    "guarded log": (lambda xp, x: xp.where(x > 0, xp.log(x), 0), [0, -1, 2]),
    "guarded quotient": (lambda xp, x: xp.where(x != 0, x / x, 0), [0, 2]),
    "exact limit": (lambda xp, x: xp.exp(xp.log(x)), [0, 2]),
    "guarded cast": (lambda xp, x: buckets(xp, x, 8), [0, 3, 20]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_trouble_is_listed_but_not_blamed(xp, name):
    report = xp.report(*HARMLESS[name])
    assert report.events
    assert report.first is None
    assert str(report).startswith("Nothing harmful")


@pytest.mark.parametrize("mask", [-INF, LOWEST])
def test_masks_are_not_trouble(xp, mask):
    def attention(xp, scores, mask):
        return xp.softmax(scores + mask), xp.softmax(xp.where(mask < 0, mask, scores))

    assert xp.report(attention, [[30, -40, 35]], [[0, mask, 0]]).first is None


def test_a_row_that_is_all_masked(xp):
    report = xp.report(lambda xp, x: xp.softmax(x), [[-INF, -INF], [0, -INF]])
    assert [(e.kind, e.op, e.harmful) for e in report.events] == [("nan", "softmax", True)]
    assert report.first.detail == "a row is all -inf"
    assert "unmasked" in str(report)
    assert "unmasked" not in str(xp.report(lambda xp, x: xp.softmax(x), [INF, 0]))


def test_a_nan_in_the_result_is_not_called_finite(xp):
    report = xp.report(lambda xp, x: (xp.rsqrt(x * x), x * x), [300])
    assert "finite" not in str(report)


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (lambda xp, x: {"a": (x + 1) / 0}, "div"),
        (lambda xp, x: xp.log(x), "log"),
        (lambda xp, x: xp.rsqrt(x), "rsqrt"),
        (lambda xp, x: buckets(xp, x, 0), "log"),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_division_by_zero(xp, program, op, dtype):
    report = xp.report(program, [0, 9], dtype=dtype)
    assert [(e.kind, e.op, e.harmful) for e in report.events] == [("divide_by_zero", op, True)]


def test_integers_divided_by_zero(xp):
    assert listed(xp.report(lambda _, a, b: a / b, [1], [0], dtype="int32")) == [
        ("divide_by_zero", True)
    ]
    assert xp.report(lambda _, x: x / x, [0], dtype="int32").first.detail == "0/0"


def test_rounding_to_a_format_without_inf(xp):
    first = xp.report(lambda _, x: lowbit.round_to(x, "e4m3"), [1000]).first
    assert (first.kind, first.detail) == ("nan", "a value is beyond the format's range")


def test_a_quotient_that_is_merely_large_is_an_overflow(xp):
    assert listed(xp.report(lambda _, a, b: a / b, [1000], [0.001])) == [("overflow", True)]


def test_only_the_origin_is_listed(xp):
    def long(xp, x):
        x = x * x
        for _ in range(40):
            x = xp.sqrt(x + 1) * 2
        return x

    assert listed(xp.report(long, [300, 1])) == [("overflow", True)]


def test_a_harmless_overflow_does_not_hide_a_harmful_one(xp):
    def both(xp, x):
        gate = xp.tanh(x * x)
        return gate * x * 1000

    report = xp.report(both, [300])
    assert listed(report) == [("overflow", False), ("overflow", True)]
    assert report.first.source == line_of(both, "1000")


def test_gradients_have_the_forward_source(xp):
    def scaled(x):
        y = x * 300
        return (y * 300).sum()

    def root(x):
        y = xp.sqrt(x)
        return y.sum()

    for function, x, kind, text in (
        (scaled, 1e-3, "overflow", "x * 300"),
        (root, 0, "divide_by_zero", "sqrt"),
    ):
        first = lowbit.watch(xp.grad(function))(xp.make([x]))[1].first
        assert (first.kind, first.phase, first.source) == (
            kind,
            "backward",
            line_of(function, text),
        )


def test_forward_trouble_stays_forward_under_differentiation(xp):
    report = xp.report(lambda xp, x: xp.grad(lambda x: rms_norm(xp, x).sum())(x), [300, 300])
    assert (report.first.phase, report.first.source) == ("forward", line_of(rms_norm, "x * x"))


def test_a_guard_does_not_protect_the_gradient(xp):
    def guarded(x):
        return xp.where(x > 0, xp.log(x), 0).sum()

    first = lowbit.watch(xp.grad(guarded))(xp.make([0, 1]))[1].first
    assert (first.kind, first.phase, first.detail) == ("nan", "backward", "0/0")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float16"])
@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_a_cast_that_overflows(xp, dtype, source):
    report = xp.report(lambda xp, x: xp.cast(x, dtype), [1, 2**17], dtype=source)
    assert listed(report) == [("overflow", True)]
    assert (report.first.magnitude, report.first.share) == (2**17, 0.5)


def test_a_cast_that_just_fits(xp):
    def cast(xp, x):
        return xp.cast(x, "float8_e4m3fn")

    assert xp.report(cast, [464]).events == []
    assert xp.report(cast, [1000]).first.kind == "overflow"


@pytest.mark.parametrize(("dtype", "tiny"), [("float16", 1e-4), ("float32", 1e-30)])
def test_underflow_has_the_share_lost(xp, dtype, tiny):
    def square(_, x):
        return x * x

    assert listed(xp.report(square, [tiny], dtype=dtype)) == [("underflow", True)]
    assert xp.report(square, [0, 0, 1], dtype=dtype).events == []
    (event,) = xp.report(square, [tiny, 1, 1, 1], dtype=dtype).events
    assert (event.kind, event.share, event.harmful) == ("underflow", 0.25, False)


def test_underflow_in_a_matrix_product(xp):
    first = xp.report(lambda _, x: x @ x, np.full((2, 2), 1e-4)).first
    assert (first.kind, first.share) == ("underflow", 1)
    assert first.magnitude == pytest.approx(2e-8, rel=1e-3)


def test_the_loss_scale_saves_the_gradient(xp):
    def gradient(scale):
        return lowbit.watch(xp.grad(lambda x: (x * 1e-4 * 1e-4).sum() * scale))(xp.make([1000]))

    lost, report = gradient(1)
    assert lost.tolist() == [0]
    assert (report.first.kind, report.first.phase) == ("underflow", "backward")
    assert report.first.loss_scale == report.loss_scale == 8192
    assert "8192" in str(report)
    saved, report = gradient(8192)
    assert saved.tolist() == pytest.approx([8192e-8], rel=2e-3)
    assert report.events == []


def test_a_nan_that_came_in(xp):
    report = xp.report(lambda _, x: x * 2 + 1, [math.nan, 1])
    assert listed(report) == [("nan", True)]
    assert "already holds NaN" in report.first.detail
    assert xp.report(lambda xp, x: xp.where(xp.isnan(x), 0, x * 2), [math.nan, 1]).events == []


def test_an_inf_that_came_in_is_noted(xp):
    report = xp.report(lambda _, x: x * 2, [INF])
    assert report.events == []
    assert "from an input" in str(report)


@pytest.mark.parametrize(
    "dtype", ["bool", "int32", "uint8", "float8_e4m3fn", "float8_e5m2", "float16", "float32"]
)
def test_every_dtype_and_shape(xp, dtype, sample):
    def program(xp, x):
        return (
            x.reshape(-1),
            (xp.cast(x, "float32") * 2).sum(),
            xp.cast(xp.cast(x, "float16"), dtype),
        )

    cases = itertools.product([(), (0,), (0, 3), (2, 3)], [None, "fp16"])
    for shape, fits in sample(cases, 2 if xp.name == "jax" else 8):
        assert xp.report(program, np.ones(shape), dtype=dtype, fits=fits).events == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["clamp near the top", "divisor", "taken branch", "softmax"])
def test_prediction_finds_what_float16_does(xp, name, dtype):
    program, values, op = HARMFUL[name]
    assert xp.report(program, values, dtype=dtype).events == []
    report = xp.report(program, values, dtype=dtype, fits=lowbit.FP16)
    assert (report.first.kind, report.first.op, report.first.format) == ("overflow", op, "fp16")


@pytest.mark.parametrize("name", ["gelu", "sigmoid", "gaussian", "relu", "branch not taken"])
def test_prediction_knows_what_is_harmless(xp, name):
    report = xp.report(*HARMLESS[name], dtype="float32", fits="fp16")
    assert ("overflow", False) in listed(report)
    assert report.first is None


def test_prediction_follows_a_value_that_shrinks_back(xp):
    program = lambda _, x: (x * x / 1000 + 1)[:1]  # noqa: E731
    result, report = lowbit.watch(program, fits="fp16")(xp, xp.make([300.5, 1], "float32"))
    assert result.tolist() == pytest.approx([91.30025])
    assert (listed(report), report.first.magnitude) == ([("overflow", True)], 300.5**2)


def test_prediction_of_inputs_masks_and_underflow(xp):
    def predicted(program, *inputs, fits="fp16"):
        return xp.report(program, *inputs, dtype="float32", fits=fits)

    assert "does not fit" in predicted(lambda _, x: x * 1e-3, [1e5]).first.detail
    assert predicted(lambda _, x: x * 2, [300], fits="e4m3").first.format == "e4m3"
    assert listed(predicted(lambda _, x: x * x * 2, [1e-4])) == [("underflow", True)]
    for mask in (np.finfo(np.float32).min, -INF, -1e9):
        assert predicted(lambda xp, x, m: xp.softmax(x + m), [1, 2], [0, mask]).first is None
    lowest = lambda xp, x: xp.softmax(xp.where(x > 1, xp.finfo(x.dtype).min, x))  # noqa: E731
    assert predicted(lowest, [1, 2]).first is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prediction_spares_what_is_float32_on_purpose(xp, dtype):
    def norm(x, back):
        given = x.dtype
        wide = x.to(xp.float32) if xp.name == "torch" else x.astype(xp.float32)
        wide = wide * wide if back == "early" else wide * xp.rsqrt((wide * wide).mean())
        narrow = wide.to(given) if xp.name == "torch" else wide.astype(given)
        return narrow * (1e5 if back == "then large" else 1)

    def first(back):
        return lowbit.watch(norm, fits="fp16")(xp.make([300, 300], dtype), back)[1].first

    assert first("late") is None
    assert first("early").source == line_of(norm, "narrow =")
    assert first("then large").source == line_of(norm, "return")


def test_a_function_without_arguments(xp):
    x = xp.make([300])
    assert lowbit.watch(lambda: x * x)()[1].first.kind == "overflow"
    assert lowbit.watch(lambda: xp.make([300]) ** 2)()[1].first.kind == "overflow"


def test_bad_arguments(xp):
    with pytest.raises(TypeError, match="fn must be a function"):
        lowbit.watch(xp.make([1]))
    with pytest.raises(ValueError, match="fits is the unknown format"):
        lowbit.watch(abs, fits="fp17")
    with pytest.raises(TypeError, match="no torch or JAX operation"):
        lowbit.watch(np.square)(np.ones(2))
