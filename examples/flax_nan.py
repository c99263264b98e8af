"""Hunts a NaN in a Flax training run: stop at the first bad step, watch that step, mend it.

python examples/flax_nan.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import lowbit


class Pool(nn.Module):
    """The mean length of the tokens' vectors. That of a padding token is zero."""

    epsilon: float

    def __call__(self, x):
        return jnp.sqrt((x * x).sum(-1) + self.epsilon).mean(-1)


class Encoder(nn.Module):
    epsilon: float = 0.0

    @nn.compact
    def __call__(self, tokens):
        x = nn.gelu(nn.Dense(16)(nn.Embed(50, 16)(tokens)))
        return Pool(self.epsilon, name="pool")(x * (tokens > 0)[..., None])


def batches():
    for step in range(20):
        tokens = jax.random.randint(jax.random.key(step), (8, 6), 1, 50)
        yield tokens.at[0, -1].set(0) if step == 12 else tokens  # One row is padded, once.


def train(model):
    optimizer = optax.adam(1e-2)

    def loss_of(params, tokens):
        return ((model.apply(params, tokens) - 1) ** 2).mean()

    @jax.jit
    def train_step(params, state, tokens):
        loss, grads = jax.value_and_grad(loss_of)(params, tokens)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    params = model.init(jax.random.key(0), next(batches()))
    state = optimizer.init(params)
    for step, tokens in enumerate(batches()):
        result = train_step(params, state, tokens)
        if lowbit.detect_overflow(result, f"step {step}"):
            _, report = lowbit.watch(train_step)(params, state, tokens)
            return (
                f"Step {step} spoils the weights, though its loss is {result[2]:.3f}.\n{report}\n"
            )
        params, state, loss = result
    return f"Mended: the loss ends at {loss:.3f}."


if __name__ == "__main__":
    print(train(Encoder()))
    print(train(Encoder(epsilon=1e-6)))
