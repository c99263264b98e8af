"""XLA fuses the portable path, whose hundreds of operations each have the array's size.

It is compiled for the default device, and never run. On a CPU, XLA keeps the operands of a sum and
the result of a division in memory, which on a GPU it doesn't.
"""

import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import lowbit
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend.optim import adamw
from lowbit.overflow._ops import survey

X = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)


def packed(scheme):
    return jax.eval_shape(lambda x: lowbit.quantize(x, scheme), X)


def stochastic(x, key):
    return lowbit.quantize(x, "mxfp8", rounding="stochastic", key=key)


def step(bits):
    optimizer = adamw(1e-3, state_bits=bits)

    def run(weights, gradients, state):
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    return run, X, X, jax.eval_shape(optimizer.init, X)


# Each gives a function and its arguments. Then come the most kernels that may write a large array,
# and the most bytes of temporaries for each element on a CPU.
PROGRAMS = {
    "quantize": (lambda: (stochastic, X, KEY), 7, 18),
    "fake_quantize": (lambda: (lambda x: lowbit.fake_quantize(x, "fp8_row"), X), 5, 14),
    "dequantize": (lambda: (lambda q: q.dequantize(), packed("nvfp4")), 2, 2),
    "linear": (lambda: (lowbit.linear, X.update(shape=(4, 2048)), packed("mxfp4")), 3, 2),
    "adamw": (lambda: step(None), 7, 8),
    "adamw in 8 bits": (lambda: step(8), 7, 8),
    "survey": (lambda: (lambda x: survey(ARRAYS, x, (0x4000, 0x4700)), X), 10, 40),
}


def large_kernels(text):
    """The operations outside any fusion that write an eighth of the elements or more."""
    fused = set(re.findall(r"calls=(%[\w.-]+)", text))
    outer = [part for part in re.split(r"\n(?=\S)", text) if part.split(" ")[0] not in fused]
    found = re.findall(r"= \(?\w+\[([\d,]+)\].*? ([\w-]+)\(%", "".join(outer))
    return [
        name
        for sizes, name in found
        if math.prod(map(int, sizes.split(","))) >= X.size // 8
        and name not in ("bitcast", "tuple", "get-tuple-element", "while")
    ]


@pytest.mark.parametrize("name", PROGRAMS)
def test_few_kernels_and_few_temporaries(name, use_isa):
    use_isa("portable")
    program, most_kernels, most_bytes = PROGRAMS[name]
    function, *arguments = program()
    compiled = jax.jit(function).lower(*arguments).compile()
    kernels = large_kernels(compiled.as_text())
    assert (name != "survey") <= len(kernels) <= most_kernels
    most_bytes = most_bytes if jax.default_backend() == "cpu" else 3
    assert compiled.memory_analysis().temp_size_in_bytes <= most_bytes * X.size


def test_a_gpu_quantizes_a_matrix_and_its_transpose_apart():
    both = jax.jit(lambda x: [lowbit.quantize(each, "fp8") for each in (x, x.T)])
    text = both.trace(X).lower(lowering_platforms=("cuda",)).as_text()
    assert "optimization_barrier" in text
