"""The optimizers' specification, in NumPy's float32 and the rounding reference."""

import hashlib

import numpy as np

import lowbit
from tests.frameworks import dtype_of
from tests.rounding import reference as rounding

BF16 = dtype_of("bfloat16")


def step_key(seed, step):
    counter = [[step % 2**32], [step >> 32], [2], [0]]
    low, high, _, _ = rounding.threefry4x32(counter, [seed % 2**32, seed >> 32, 0, 0], 12)
    return int(high[0]) << 32 | int(low[0])


def offset_of_path(*names):
    digest = hashlib.sha256(b"\0".join(name.encode() for name in names)).digest()
    return int(np.frombuffer(digest, "<u8")[0]) & ~15


def written(x, dtype, random, write):
    if dtype == np.float32:
        return x
    random = random.astype(np.int64) * 15677**write % 2**16
    fmt = lowbit.as_format(np.dtype(dtype))
    return np.asarray(rounding.encode(x, fmt, "stochastic", random=random)).view(dtype)


@np.errstate(all="ignore")
def adamw(
    weights, gradients, random, lr=1e-3, eps=1e-8, weight_decay=1e-2, amsgrad=False, old_steps=0
):
    """The weights and moments after a step for each gradient. random(step) gives R.

    The first `old_steps` are the first release's, which rounded AMSGrad's second moments too.
    """
    narrow = np.float32 if weights.dtype == np.float32 else BF16
    moments = [np.zeros(weights.shape, narrow)] * (3 if amsgrad else 2)
    for step, gradient in enumerate(gradients, 1):
        p, g, m, v, *top = (x.astype(np.float32) for x in (weights, gradient, *moments))
        m, v = 0.9 * m + (1 - 0.9) * g, 0.999 * v + (1 - 0.999) * g * g
        top = [np.maximum(v, x) for x in top]
        root = np.sqrt([v, *top][-1]) * (1 - 0.999**step) ** -0.5 + eps
        p = (1 - lr * weight_decay) * p - lr / (1 - 0.9**step) * m / root
        bits = random(step)
        weights = written(p, weights.dtype, bits, 0)
        second = np.float32 if amsgrad and step > old_steps else narrow
        moments = [written(m, narrow, bits, 1), *(written(x, second, bits, 2) for x in (v, *top))]
    return [weights, *moments]


def _sizes(exponent_bits):
    """The finite sizes of a format with three bits of mantissa, whose smallest normal one is 1."""
    normal = [2.0**e * (1 + m / 8) for e in range(2**exponent_bits - 1) for m in range(8)]
    return np.array([m / 8 for m in range(8)] + normal[:-1])


def in_blocks(x, row, random, write):
    """The values that an 8-bit moment holds for `x`, by a search among all of its format's."""
    sizes, result = _sizes(3 + write), np.empty(x.size, np.float32)
    flat, thresholds = x.ravel().astype(float), random.ravel().astype(int) * 15677**write % 2**16
    for start in (r + c for r in range(0, x.size, row) for c in range(0, row, 32)):
        at = slice(start, min(start + 32, start // row * row + row))
        size = np.abs(flat[at])
        if not size.max() <= 1.75 * 2.0**126:
            result[at] = np.nan
            continue
        grid = next(g for e in range(-123, 128) if (g := sizes * 2.0**e)[-1] >= size.max())
        below = np.minimum(np.searchsorted(grid, size, "right") - 1, len(grid) - 2)
        # The fraction has 20 bits, as it has between two normal values.
        fraction = np.rint((size - grid[below]) / (grid[below + 1] - grid[below]) * 2**20) / 2**20
        code = below + (fraction + (thresholds[at] + 0.5) / 2**16 >= 1)
        code = np.maximum(code, size >= 2.0**-133) if write == 2 else code
        result[at] = np.copysign(grid[code], flat[at])
    return result.reshape(x.shape)


@np.errstate(all="ignore")
def adamw_in_blocks(weights, gradients, random, row, lr=1e-3, eps=1e-8, weight_decay=1e-2):
    """As `adamw` with `state_bits=8`. The moments come as their values."""
    m = v = np.zeros(weights.shape, np.float32)
    for step, gradient in enumerate(gradients, 1):
        p, g, bits = weights.astype(np.float32), gradient.astype(np.float32), random(step)
        m, v = 0.9 * m + (1 - 0.9) * g, 0.999 * v + (1 - 0.999) * g * g
        root = np.sqrt(v) * (1 - 0.999**step) ** -0.5 + eps
        p = (1 - lr * weight_decay) * p - lr / (1 - 0.9**step) * m / root
        weights = written(np.asarray(p), weights.dtype, bits, 0)
        m, v = in_blocks(m, row, bits, 1), in_blocks(v, row, bits, 2)
    return [weights, m, v]


def moment_of(codes, scales, row, write):
    """The values of stored codes and scales, as docs/optimizers.md defines them."""
    codes, scales = np.asarray(codes), np.asarray(scales).astype(float)
    each = np.repeat(scales.reshape(codes.size // row, -1), 32, 1)[:, :row].reshape(codes.shape)
    e4m3 = codes.view(dtype_of("float8_e4m3fn")).astype(float) * 64
    values = (e4m3 if write == 1 else _sizes(5)[codes]) * 2.0 ** (each - 127)
    return np.where(each == 255, np.nan, values).astype(np.float32)


@np.errstate(all="ignore")
def sgd(weights, gradients, random, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    narrow, moments = np.float32 if weights.dtype == np.float32 else BF16, []
    for step, gradient in enumerate(gradients, 1):
        p, g, bits = weights.astype(np.float32), gradient.astype(np.float32), random(step)
        g = g + weight_decay * p if weight_decay else g
        if momentum:
            v = momentum * moments[0].astype(np.float32) + (1 - dampening) * g if moments else g + 0
            g, moments = g + momentum * v if nesterov else v, [written(v, narrow, bits, 1)]
        weights = written(p - lr * g, weights.dtype, bits, 0)
    return [weights, *moments]


@np.errstate(all="ignore")
def problem(shape, dtype, steps=3, gradient_dtype=None, hard=False):
    """Weights and gradients. Hard ones span the whole range, and a few are not finite."""
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((steps + 1, *shape), np.float32)
    if hard:
        span = (-26, 16) if dtype == "float16" else (-140, 100)
        arrays *= np.exp2(rng.integers(*span, shape)).astype(np.float32)
        special = np.uint32([0, 2**31, 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0xFFFFFFFF])
        arrays.flat[rng.choice(arrays.size, 60)] = np.tile(special.view(np.float32), 10)
    gradients = arrays[1:].astype(dtype_of(gradient_dtype or dtype))
    return np.array(arrays[0], dtype_of(dtype)), [np.array(each) for each in gradients]
