"""Planted faults and healthy programs in JAX, with the rate at which each is misjudged."""

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from jax import lax
from jax.scipy import special, stats

import lowbit
from lowbit import watch
from lowbit.jax_backend import optim
from tests import versions
from tests.overflow.watching import assert_no_false_alarm, assert_none_is_missed

INF, E4M3, LABELS, TAIL = np.inf, jnp.float8_e4m3fn, np.array([0, 1]), [-1, -30]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def normal(*shape):
    return np.float32(np.random.default_rng(0).normal(size=shape))


def watched(dtype, fits=None):
    def case(function, *inputs, **named):
        def run():
            given = {name: jnp.array(x, dtype) for name, x in named.items()}
            return watch(function, fits=fits)(*(jnp.array(x, dtype) for x in inputs), **given)[1]

        return run

    return case


real, single, predicted = watched("float16"), watched("float32"), watched("float32", "fp16")
in_bf16 = watched("float32", "bf16")


def filled(shapes, dtype, gain=0.3):
    """Weights for those shapes, with no initializer to compile."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.asarray(gain * rng.normal(size=x.shape), dtype), shapes)


class Net(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(dtype=self.dtype)(nn.Dense(16, dtype=self.dtype)(x))
        return nn.Dense(2, dtype=self.dtype)(nn.relu(x))


def trained(optimizer, dtype="float32", compute=None, fits=None, gain=1, update=None):
    """Three steps in a scan. `gain` scales the loss."""

    def run():
        model, batches = Net(compute), jnp.asarray(normal(3, 2, 8), dtype)
        params = filled(jax.eval_shape(model.init, jax.random.key(0), batches[0]), dtype)

        def loss(params, x):
            return gain * cross_entropy(model.apply(params, x).astype("float32"), LABELS).mean()

        def step(carry, x):
            params, state = carry
            value, gradients = jax.value_and_grad(loss)(params, x)
            updates, state = optimizer.update(gradients, state, params)
            return ((update or optax.apply_updates)(params, updates), state), value

        def train(params, state, batches):
            return lax.scan(step, (params, state), batches)

        return watch(train, fits=fits)(params, optimizer.init(params), batches)[1]

    return run


def clipped(optimizer):
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def own_update(params, updates):
    return optim.apply_updates(params, updates, 0)


def nnx_step(optimizer, fits=None, spread=1, **dtypes):
    def run():
        versions.require("flax", (0, 11))
        options = {"rngs": nnx.Rngs(0), **dtypes}
        layers = nnx.Linear(8, 8, **options), nnx.BatchNorm(8, **options), nnx.gelu
        model = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=nnx.Rngs(1)))
        state = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

        @nnx.jit
        def step(model, state, x):
            loss, gradients = nnx.value_and_grad(lambda m: jnp.tanh(m(x))[:, ::2].var())(model)
            state.update(model, gradients)
            return loss

        x = jnp.asarray(normal(4, 8) * spread, dtypes.get("dtype"))
        return watch(step, fits=fits)(model, state, x)[1]

    return run


def updated(optimizer):
    def step(params, gradients):
        updates, state = optimizer.update(gradients, optimizer.init(params), params)
        return optax.apply_updates(params, updates), state

    return step


def with_state(optimizer, gradients):
    """The state is an argument, so `fits=` converts it too."""

    def run():
        params, step = jnp.ones(2), jax.jit(optimizer.update)
        return watch(step, fits="fp16")(jnp.array(gradients), optimizer.init(params), params)[1]

    return run


def masked_attention(q):
    mask = jnp.where(jnp.tri(2, dtype=bool), 0, jnp.finfo(q.dtype).min).astype(q.dtype)
    return jax.nn.softmax(q @ q.T / 8 + mask)


def optional_upcast(x, upcast):
    return (x.astype(jnp.float32 if upcast else x.dtype) ** 2 / 300).astype(x.dtype)


def batch_norm(x):
    model = nn.BatchNorm(use_running_average=False, momentum=0.9)
    ones = jnp.ones(x.shape[1], x.dtype)
    state = {"params": {"scale": ones, "bias": ones}, "batch_stats": {"mean": ones, "var": ones}}
    y, state = model.apply(state, x, mutable="batch_stats")
    return y, jax.tree.map(lambda each: each.astype(x.dtype), state)


def ctc(logits, length):
    labels = np.ones((1, length), int)
    return optax.ctc_loss(logits[None], jnp.zeros((1, 3)), labels, jnp.zeros((1, length)))


def beam_search(logits):
    scores = jnp.array([0, -1e9]).astype(logits.dtype)[:, None] + jax.nn.log_softmax(logits)
    return lax.top_k(scores.ravel(), 2)


@jax.custom_vjp
def amplified(x):
    return x


amplified.defvjp(lambda x: (x, None), lambda _, g: (g * 300 * 300,))


def solved(field, solver=None):
    def solve(y):
        term, steps = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.ConstantStepSize()
        if solver is None:
            steps = diffrax.PIDController(1e-3, 1e-3)
        options = {"stepsize_controller": steps, "max_steps": 64}
        return diffrax.diffeqsolve(term, solver or diffrax.Heun(), 0, 2, 0.1, y, **options).ys

    return solve


def equinox_model(gain, differentiate=False):
    def run():
        model = eqx.filter_eval_shape(eqx.nn.MLP, 8, 2, 8, 2, key=jax.random.key(0))
        shapes, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        model = eqx.combine(filled(shapes, "float32", gain), rest)

        def loss(model, x):
            return cross_entropy(jax.vmap(model)(x), LABELS).mean()

        function = eqx.filter_jit(eqx.filter_grad(loss) if differentiate else loss)
        return watch(function, fits="fp16")(model, normal(2, 8))[1]

    return run


def dynamic_scale(w):
    scale, finite, _, slope = DynamicScale().value_and_grad(
        lambda w: (w.astype("float16") ** 2).astype("float32").sum()
    )(w)
    return jnp.where(finite, w - slope / 10, w), scale


# Each has its program, how its first harmful event begins, and a word of the advice.
FAULTS = {
    "masked attention": (predicted(masked_attention, [[40] * 64] * 2), "overflow dot", "float32"),
    "no upcast": (predicted(lambda x: optional_upcast(x, False), [300]), "overflow", "float32"),
    "normalize": (
        predicted(lambda x: x / jnp.maximum(jnp.linalg.norm(x), 1e-12), [0, 0]),
        "nan div",
        "epsilon",
    ),
    "log": (predicted(lambda p: jnp.log(p + 1e-8), [0, 1]), "divide_by_zero log", "epsilon"),
    "a probability of 1 in bf16": (
        in_bf16(lambda p: jnp.log(1 - p), [0.999]),
        "divide_by_zero log",
        "zero",
    ),
    "a sigmoid of 1 in bf16": (
        in_bf16(lambda x: jnp.log(1 - jax.nn.sigmoid(x)), [8]),
        "divide_by_zero log",
        "logsigmoid",
    ),
    "adam's eps": (predicted(updated(clipped(optax.adam(1e-3))), [1, 1], [0, 1]), "", "eps"),
    "adam's eps, predicted": (with_state(optax.adam(1e-3), [0, 1.0]), "", "eps"),
    "adam's squares": (with_state(optax.adam(1e-3, eps=1e-4), [1e-3, 2e-3]), "underflow", "eps"),
    "a global norm": (
        real(updated(clipped(optax.sgd(0.1))), [1, 1], [300, 1]),
        "overflow",
        "float32",
    ),
    "a small norm": (real(jnp.linalg.norm, [1e-4, 2e-5]), "underflow", "float32"),
    "a small norm, inverted": (
        real(lambda x: x * lax.rsqrt((x * x).mean() + 1e-7), [1e-4] * 2),
        "underflow mul",
        "float32",
    ),
    "a small norm, held to less": (
        real(lambda x: jnp.linalg.norm(x) < 1e-4, [1e-4] * 2),
        "underflow",
        "float32",
    ),
    "a small softplus": (real(lambda x: jnp.log(nn.softplus(x)), [-30]), "", ""),
    "logsumexp of overflows": (real(lambda x: special.logsumexp(-x * x), [300]), "", ""),
    "a variance that is inf": (
        real(lambda x, var: x * lax.rsqrt(var), [1, 2], var=[INF, 1]),
        "overflow",
        "load the weights again",
    ),
    "a factor that is lost": (predicted(lambda x: x * 1e-8, [300]), "underflow mul", "float32"),
    "its gradient": (predicted(jax.grad(lambda x: (x * 1e-8).sum()), [1]), "underflow", "32"),
    "a number that is inf": (predicted(lambda x: 1e5 - x, [300]), "overflow sub", "float32"),
    "an array of it": (predicted(lambda x: x / jnp.full_like(x, 1e5), [300]), "overflow", "32"),
    "a learning rate": (real(updated(optax.sgd(1000)), [1], [100]), "overflow", "rate"),
    "adam in a loop": (trained(optax.adam(1e-3), fits="fp16"), "", "eps"),
    "no loss scale": (trained(optax.sgd(0.1), compute="float16", gain=1e-8), "underflow", "loss"),
    "too much loss scale": (
        trained(optax.sgd(1e-9), compute="float16", gain=1e6),
        "overflow",
        "loss scale",
    ),
    "masked label": (
        real(lambda x: cross_entropy(x, LABELS).mean(), [[-INF, 1], [0, 1]]),
        "divide_by_zero",
        "label",
    ),
    "smoothing": (
        single(
            lambda x: optax.softmax_cross_entropy(x, optax.smooth_labels(jnp.eye(2), 0.1)),
            [[1, -INF], [0, 1]],
        ),
        "divide_by_zero",
        "smoothing",
    ),
    "a label of -100": (
        single(lambda x: cross_entropy(x, LABELS - 100), [[1, 2], [0, 1]]),
        "nan gather",
        "-100",
    ),
    "no labels": (single(lambda x, w: (x * w).sum() / w.sum(), [1], [0]), "nan div", "zero"),
    "batch norm": (real(batch_norm, normal(8, 2) * 2000), "overflow", "float32"),
    "batch norm's state": (nnx_step(optax.sgd(0.1), "fp16", 8000), "overflow", "float32"),
    "round_to": (single(lambda x: lowbit.round_to(x, "e4m3"), [1e-5]), "underflow", "scale"),
    "round_to, NaN": (single(lambda x: lowbit.round_to(x, "e4m3"), [1e3]), "nan", "saturate"),
    "saturate": (
        predicted(lambda x: lowbit.round_to(x, "e4m3", saturate=True), [1e3]),
        "overflow round_to",
        "scale",
    ),
    "erfc": (single(lambda x: jnp.log(special.erfc(-x)), TAIL), "underflow erfc", "logarithms"),
    "cdf": (single(lambda x: jnp.log(stats.norm.cdf(x)), TAIL), "underflow ndtr", "log_ndtr"),
    "prod": (single(lambda p: jnp.log(p.prod()), [0.01] * 60), "underflow", "logarithms"),
    "clamp": (
        single(lambda x: x.clip(-448, 448).astype(E4M3), [1, *[-3e3, 900] * 4]),
        "overflow",
        "scale",
    ),
    "a norm's slope": (single(jax.grad(jnp.linalg.norm), [0, 0]), "divide_by_zero", "slope"),
    "where's other branch": (
        single(jax.grad(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum()), [-1, 1]),
        "nan sqrt",
        "domain",
    ),
    "a custom gradient": (
        predicted(jax.grad(jax.checkpoint(lambda x: amplified(x).sum())), [1]),
        "overflow mul",
        "loss scale",
    ),
    "a row that is all masked": (
        predicted(lambda x: jax.nn.softmax(x - 1e9), [1, 2]),
        "nan softmax",
        "unmasked",
    ),
    "cholesky": (single(jnp.linalg.cholesky, [[1, 2], [2, 1]]), "nan cholesky", "identity"),
    "a singular matrix": (single(jnp.linalg.inv, [[1, 1], [1, 1]]), "divide", "pinv"),
    "a scatter": (
        predicted(lambda x: jax.ops.segment_sum(x, LABELS * 0, 1), [4e4, 4e4]),
        "overflow scatter",
        "float32",
    ),
    "a count": (
        predicted(lambda x: x / jnp.full(2, 10**5).astype(x.dtype), [9e3, 1]),
        "over",
        "32",
    ),
    "equinox": (equinox_model(30), "overflow dot", "float32"),
    "diffrax": (single(solved(lambda y: 1e3 * y, diffrax.Euler()), [9]), "overflow", "rescale"),
}
HEALTHY = {
    "upcast": predicted(lambda x: optional_upcast(x, True), [300]),
    "attention": predicted(masked_attention, [[10] * 64] * 2),
    "jax's attention": predicted(
        jax.grad(lambda q: jax.nn.dot_product_attention(q, q, q, is_causal=True).sum()),
        normal(1, 4, 2, 8),
    ),
    "own tiny": predicted(lambda p: jnp.log(jnp.maximum(p, jnp.finfo(p.dtype).tiny)), [0, 1]),
    "one tiny bias": predicted(lambda x, bias: x + bias, [1, 2], [1e-9, 0]),
    "beams": real(beam_search, [1, 2]),
    "beams, predicted": predicted(beam_search, [1, 2]),
    "masked logits": real(lambda x: cross_entropy(x, LABELS).mean(), [[1, -INF], [0, 1]]),
    "masked logsumexp": real(lambda x: special.logsumexp(x, 1), [[-INF, 1], [-INF, -INF]]),
    "a softmax with where": real(lambda x: jax.nn.log_softmax(x, where=x > 0), [-1, 1, 2]),
    "sampling": predicted(
        lambda x: jax.random.categorical(jax.random.key(0), jnp.where(x > 0, x, -INF)),
        normal(4, 512),
    ),
    "entropy": single(lambda p: special.entr(p) + special.xlogy(p, p), [0, 0.5]),
    "activations": predicted(
        jax.grad(lambda x: (nn.softplus(x) + nn.elu(x) + nn.silu(x) + nn.log_sigmoid(x)).sum()),
        [-90, -1, 0, 90],
    ),
    "saturated": real(lambda x: (nn.softplus(x), jnp.logaddexp(x, 0), 1 / (1 + jnp.exp(-x))), [30]),
    "a small norm, with eps": real(lambda x: x * lax.rsqrt((x * x).mean() + 1e-3), [1e-4] * 2),
    "far limits": predicted(lambda x: jnp.where(x < 1e5, x.clip(0, 1e9), 1e5).min(), [1, 300]),
    "a small decay": predicted(lambda x: x - 1e-8 * x, [1, 300]),
    "a safe norm": single(jax.grad(lambda x: optax.safe_norm(x, 1e-3)), [0, 0]),
    "ctc": single(jax.grad(lambda x: ctc(x, 2).sum()), normal(3, 2)),
    "solve": single(lambda a: jnp.linalg.solve(a, a[0]) * jnp.linalg.det(a), normal(3, 3)),
    "gaussian": single(lambda x: jnp.exp(-x * x), TAIL),
    "logcdf": single(stats.norm.logcdf, TAIL),
    "median": single(lambda x: (jnp.median(x), jnp.nanmean(x), jnp.percentile(x, 90)), TAIL),
    "pooling": real(jax.grad(lambda x: nn.max_pool(x, (2,), padding="SAME").sum()), normal(4, 2)),
    "scaled FP8": single(lambda x: (x * 448 / abs(x).max()).clip(-448, 448).astype(E4M3), [3, -3]),
    "mxfp4": predicted(lambda x: lowbit.fake_quantize(x, "mxfp4"), np.linspace(-3, 3, 64) ** 3),
    "flax's loss scale": single(dynamic_scale, [1, 2]),
    "a skipped step": trained(
        optax.apply_if_finite(optax.sgd(1e-9), 5), compute="float16", gain=1e6
    ),
    "small gradients, clipped": real(updated(clipped(optax.sgd(0.1))), [1, 1], [1e-4, 2e-5]),
    "a small bias, clipped": predicted(
        lambda *g: updated(clipped(optax.sgd(0.1)))(g, g), [1, 2], [1e-4, 2e-5]
    ),
    "adamw, mixed": trained(clipped(optax.adamw(1e-3)), compute="float16", gain=100),
    "adamw, bf16": trained(clipped(optax.adamw(1e-3)), "bfloat16"),
    "adamw, predicted for bf16": trained(clipped(optax.adamw(1e-3)), fits="bf16"),
    "sgd": trained(clipped(optax.sgd(0.1, 0.9)), "float16"),
    "lion, predicted": trained(clipped(optax.lion(1e-3)), fits="fp16"),
    "adafactor": trained(optax.adafactor(1e-3)),
    "lamb, on a schedule": trained(optax.lamb(optax.warmup_cosine_decay_schedule(0, 1e-3, 2, 9))),
    "own adamw": trained(optim.adamw(1e-3), "float16", update=own_update),
    "nnx": nnx_step(clipped(optax.adamw(1e-3))),
    "nnx, mixed": nnx_step(clipped(optax.adamw(1e-3)), dtype=jnp.float16),
    "nnx, predicted": nnx_step(clipped(optax.sgd(0.1, 0.9)), "fp16"),
    "equinox": equinox_model(0.3, differentiate=True),
    "diffrax": single(solved(jnp.negative), [1, 2]),
    "diffrax, predicted": predicted(solved(jnp.negative, diffrax.Euler()), [1, 2]),
}


def test_every_fault_is_named_with_its_advice(sample, capsys):
    faults = {name: (FAULTS[name][0](), *FAULTS[name][1:]) for name in sample(FAULTS, 2)}
    assert_none_is_missed("JAX", faults, capsys)


def test_no_healthy_program_is_blamed_or_doubted(sample, capsys):
    reports = {name: HEALTHY[name]() for name in sample(HEALTHY, 2)}
    assert_no_false_alarm("JAX", reports, capsys)
