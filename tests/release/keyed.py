"""Calls whose bytes a key decides. Each gives a digest of them, in one table for each kind."""

import functools
import hashlib

import numpy as np

import lowbit
from lowbit import Format, Scheme
from tests.checkpoints import files
from tests.frameworks import FRAMEWORKS, dtype_of

KEY = 0xF123456789ABCDEF


def digest(arrays):
    found = hashlib.sha256()
    for x in arrays:
        found.update(f"{x.dtype.name} {x.shape}".encode() + x.tobytes())
    return found.hexdigest()[:16]


def integers(shape, bound, salt):
    """Scattered integers in [0, bound), which no library's generator has a say in."""
    n = np.arange(np.prod(shape), dtype=np.uint64).reshape(shape) + np.uint64(salt << 24)
    for _ in range(2):
        n = (n ^ n >> np.uint64(15)) * np.uint64(2654435761) % np.uint64(2**32)
    return (n >> np.uint64(8)).astype(np.int64) % bound


def values(shape, dtype="float32"):
    """Both signs, with magnitudes that differ by row and column, and exact in the dtype."""
    top = 2 ** {"bfloat16": 8, "float16": 11}.get(dtype, 23)
    exponents = integers((*shape[:-1], 1), 7, 1) + integers(shape[-1:], 4, 2) - 5
    x = np.ldexp((integers(shape, 2 * top, 3) - top) / top, exponents.astype(np.int32))
    return x.astype(dtype_of(dtype))


# Quantization: the scheme, the input's dtype and the scale rule.
QUANTIZATIONS = {
    "fp8": ("fp8", "float32", None),
    "fp8_row": ("fp8_row", "bfloat16", None),
    "fp8_block": ("fp8_block", "float32", None),
    "mxfp8": ("mxfp8", "float16", None),
    "mxfp6": ("mxfp6", "float64", None),
    "mxfp4": ("mxfp4", "bfloat16", None),
    "mxfp4, ceil": ("mxfp4", "float32", "ceil"),
    "nvfp4": ("nvfp4", "float32", None),
    "nvfp4 in squares": (Scheme("e2m1", (16, 16), "e4m3", global_scale=True), "bfloat16", None),
    "e5m2 by column": (Scheme("e5m2", (None, 1)), "float32", None),
    "e3m2 with bf16 scales": (Scheme("e3m2", 7, "bf16"), "float16", None),
    "12 bits": (Scheme(Format(5, 6), (2, 3), "e8m0"), "float32", "ceil"),
}


def quantization(case, framework):
    scheme, dtype, scale_rule = QUANTIZATIONS[case]
    options = {"rounding": "stochastic", "key": KEY, "scale_rule": scale_rule}

    def everything(x):
        q = lowbit.quantize(x, scheme, **options)
        parts = [part for part in (q.codes, q.stored_scales, q.global_scale) if part is not None]
        return (*parts, q.dequantize(), lowbit.fake_quantize(x, scheme, **options))

    return digest(framework.run(everything, values((2, 131, 133), dtype)))


# The optimizers promise their bits and their rounding, but not float32's last place. So these runs
# are exact in float32: inputs have 8 bits, and every factor is a small multiple of a power of two.
# Adam's root vanishes beside an eps of 2**30, and its bias corrections are 1, as either the betas
# are 0 or the run resumes at a late step. The results have up to 20 bits, so all need rounding.
SHAPES = {"bias": (37,), "kernel": (33, 65)}
LR, EPS, DECAY, LATE = 2.0**24, 2.0**30, 2.0**-28, 1000
DTYPES = ("bfloat16", "float16")


def weights(shape, dtype):
    return (1 + integers(shape, 128, 4) / 128).astype(dtype_of(dtype))


def gradients(shape, dtype, step):
    return (integers(shape, 512, 5 + step) / 128 - 2).astype(dtype_of(dtype))


def torch_steps(name, dtype, start=0, **options):
    import torch

    from lowbit.torch_backend import optim

    framework = FRAMEWORKS["torch"]
    params = [torch.nn.Parameter(framework.array(weights(x, dtype))) for x in SHAPES.values()]
    optimizer = getattr(optim, name)([{"params": [p]} for p in params], seed=KEY, **options)
    if start:
        state = {number: {"step": torch.tensor(float(start))} for number in range(len(params))}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    for step in range(3):
        for p in params:
            p.grad = framework.array(gradients(tuple(p.shape), dtype, step))
        optimizer.step()
    states = [sorted(optimizer.state[p].items()) for p in params]
    # The first release rounded AMSGrad's second moments, which made their maximum too large.
    left_out = ("step", "exp_avg_sq", "max_exp_avg_sq") if options.get("amsgrad") else ("step",)
    moments = [x for state in states for key, x in state if key not in left_out]
    return digest(map(framework.numpy, [*params, *moments]))


def tree(make, *arguments):
    return {"layers": [{name: make(shape, *arguments) for name, shape in SHAPES.items()}]}


def jax_adamw(dtype, beta, start=0):
    import jax
    import optax

    from lowbit.jax_backend.optim import adamw

    optimizer, params = (
        adamw(LR, beta, beta, EPS, weight_decay=DECAY, seed=KEY),
        tree(weights, dtype),
    )
    adam, *rest = optimizer.init(params)
    state = (adam._replace(count=adam.count + start), *rest)

    @jax.jit
    def advance(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    for step in range(3):
        params, state = advance(params, state, tree(gradients, dtype, step))
    return digest(map(np.asarray, jax.tree.leaves((params, state[0].mu, state[0].nu))))


def jax_apply_updates(dtype):
    import jax

    from lowbit.jax_backend.optim import apply_updates

    params = tree(weights, dtype)
    updates = jax.tree.map(lambda x: x / 64, tree(gradients, "float32", 0))
    typed = jax.random.wrap_key_data(np.uint32([2**31 + 1, 7]), impl="threefry2x32")
    both = jax.jit(lambda key: [apply_updates(params, updates, each) for each in (KEY, key)])
    return digest(map(np.asarray, jax.tree.leaves(both(typed))))


def in_each_dtype(runs):
    return {
        f"{name}, {dtype}": functools.partial(run, dtype)
        for name, run in runs.items()
        for dtype in DTYPES
    }


torch_adamw = functools.partial(torch_steps, "AdamW", lr=LR, eps=EPS, weight_decay=DECAY)
torch_sgd = functools.partial(torch_steps, "SGD", lr=2**-6)
TORCH_OPTIMIZERS = in_each_dtype(
    {
        "AdamW": functools.partial(torch_adamw, betas=(0.0, 0.0)),
        "AdamW, resumed": functools.partial(torch_adamw, start=LATE, betas=(0.5, 0.5)),
        "AMSGrad": functools.partial(torch_adamw, start=2**32, betas=(0.5, 0.5), amsgrad=True),
        "SGD": torch_sgd,
        "SGD, Nesterov": functools.partial(torch_sgd, momentum=0.5, nesterov=True),
    }
)
JAX_OPTIMIZERS = in_each_dtype(
    {
        "adamw": functools.partial(jax_adamw, beta=0.0),
        "adamw, resumed": functools.partial(jax_adamw, beta=0.5, start=LATE),
        "apply_updates": jax_apply_updates,
    }
)

TARGETS = ("bf16", "fp16", *files.SCHEMES)


def conversion_source(folder):
    """`convert` works in pieces of 2**20 elements. The first weight ends in a ragged second one."""
    tensors = {"up.weight": values((1030, 1056)), "down.weight": values((3, 64))}
    return files.save(folder / "source.safetensors", tensors)


def conversion(target, source):
    dest = source.with_name("dest.safetensors")
    files.convert(source, dest, target, rounding="stochastic", seed=KEY, force=True)
    return {name: digest([x]) for name, x in sorted(files.load(dest).items())}
