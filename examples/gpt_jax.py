"""Trains a tiny Flax GPT in float32, under each recipe, and with 8-bit optimizer state.

python examples/gpt_jax.py [--runs mxfp8 nvfp4] [--seeds 1] [--plot FILE]
"""

import functools

import gpt_task as task
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from gpt_task import CONTEXT, HEADS, LAYERS, VOCABULARY, WIDTH

from lowbit.jax_backend import optim, use_recipe

AS_IN_TORCH = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        linear = functools.partial(nnx.Linear, kernel_init=AS_IN_TORCH, rngs=rngs)
        self.qkv, self.out = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH)
        self.up, self.down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH)

    def __call__(self, x):
        q, k, v = jnp.unstack(self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Param(jax.random.normal(rngs(), (CONTEXT, WIDTH)) * WIDTH**-0.5)
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.lm_head = nnx.Linear(WIDTH, VOCABULARY, kernel_init=AS_IN_TORCH, rngs=rngs)

    def __call__(self, rows):
        """The loss of predicting each character from those before it."""
        x = self.blocks(self.embed(rows[:, :-1]) + self.positions[...])
        logits = self.lm_head(self.norm(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


@functools.cache  # So that the seeds of a run share one compiled program.
def adamw(state_bits):
    rates = jnp.asarray(task.schedule())
    return optim.adamw(
        lambda step: rates[step], weight_decay=task.WEIGHT_DECAY, state_bits=state_bits
    )


@nnx.jit
def fit(model, optimizer, batches, validation):
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    def steps(carry, rows):
        model, optimizer = carry
        loss, gradients = nnx.value_and_grad(lambda model: model(rows))(model)
        optimizer.update(model, gradients)
        return carry, loss

    _, losses = steps((model, optimizer), batches)
    return losses, model(validation)


def train(recipe, state_bits, seed):
    model = GPT(nnx.Rngs(seed))
    use_recipe(model, recipe, seed=seed)  # The one line. The embedding and the head stay wide.
    optimizer = nnx.Optimizer(model, adamw(state_bits), wrt=nnx.Param)
    losses, final = fit(model, optimizer, *task.data(seed))
    return losses.tolist(), float(final)


if __name__ == "__main__":
    task.main("JAX", train)
