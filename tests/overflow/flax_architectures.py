"""Tiny Flax transformers, each with the traits by which a published family differs in range."""

import dataclasses
import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTH, HEADS, LENGTH, VOCABULARY = 16, 2, 8, 32


@dataclasses.dataclass(frozen=True)
class Traits:
    norm: str = "layer"
    place: str = "before"  # Of the norms: or "after", "both", or "parallel" for one that is shared.
    mixer: str = "softmax"
    mask: str = "where"
    positions: str = "learned"
    mlp: str = "gelu"
    stack: str = "plain"  # Or "scan", "remat", or "decoder", which attends to an encoder.
    key_heads: int = HEADS
    cap: float = 0
    normed_keys: bool = False
    wide_softmax: bool = False
    tied: bool = False


def rotary(**traits):
    return Traits(**{"norm": "rms", "positions": "rotary", "mlp": "swiglu", **traits})


ARCHITECTURES = {
    "gpt2": Traits(tied=True),
    "bert": Traits(place="after", mask="padding", mlp="erf"),
    "opt": Traits(mask="added", mlp="relu", wide_softmax=True),
    "gptj": Traits(place="parallel", positions="rotary", mask="billion"),
    "bloom": Traits(positions="alibi", mask="added"),
    "falcon": Traits(place="parallel", positions="rotary", key_heads=1, mask="infinite"),
    "llama": rotary(mask="added", wide_softmax=True),
    "mistral": rotary(mask="window", key_heads=1),
    "mixtral": rotary(mlp="experts", wide_softmax=True),
    "gemma2": rotary(place="both", cap=30, mlp="geglu", tied=True),
    "qwen3": rotary(normed_keys=True, key_heads=1),
    "olmo": rotary(norm="bare", place="after"),
    "nemotron": rotary(norm="layer", mlp="squared"),
    "t5": Traits(norm="rms", positions="relative", mlp="geglu", stack="decoder"),
    "bart": Traits(place="after", positions="sines", stack="decoder", mixer="flax"),
    "maxtext": rotary(stack="scan"),
    "rematted": Traits(stack="remat", mixer="flax"),
    "naive": rotary(norm="narrow", mask="infinite"),
    "dyt": Traits(norm="tanh", mlp="swiglu"),
    "swin2": Traits(mixer="cosine", place="after", positions="relative", mask="padding"),
    "linear": Traits(mixer="linear", positions="sines"),
    "flash": rotary(mixer="blocks"),
    "griffin": Traits(mixer="recurrent", norm="rms", mlp="geglu"),
    "conformer": Traits(mixer="convolution", norm="group", mlp="swiglu"),
}


def normed(kind, x):
    if kind == "narrow":
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    if kind == "tanh":
        return jnp.tanh(x / 2)
    if kind == "bare":
        return nn.LayerNorm(use_bias=False, use_scale=False)(x)
    return nn.GroupNorm(2)(x) if kind == "group" else NORMS[kind]()(x)


NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}
PLACES = np.arange(LENGTH)
BEHIND = PLACES[:, None] - PLACES
ANGLES = np.float32(PLACES[:, None] * 100.0 ** -np.linspace(0, 1, WIDTH // 2))


def rotated(x):
    angles = ANGLES[:, None, ::HEADS]
    cos, sin = (jnp.asarray(f(angles), x.dtype) for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def masked(kind, scores):
    seen = {"window": (BEHIND >= 0) & (BEHIND < 3), "padding": PLACES < 6}.get(kind, BEHIND >= 0)
    least = {"billion": -1e9, "infinite": -jnp.inf}.get(kind, jnp.finfo(scores.dtype).min)
    if kind in ("added", "padding", "billion"):
        return scores + jnp.where(seen, 0, least).astype(scores.dtype)
    return jnp.where(seen, scores, least)


def in_blocks(scores, v):
    """A softmax whose maximum and sum are kept up to date, block by block."""

    def block(state, parts):
        (top, total, out), (scores, v) = state, parts
        new = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new), jnp.exp(top - new)
        out = out * fade + jnp.einsum("hqk,khd->hqd", weights, v)
        return (new, total * fade + weights.sum(-1, keepdims=True), out), None

    zeros = jnp.zeros_like(scores[..., :1])
    start = zeros - jnp.inf, zeros, zeros * jnp.zeros_like(v[0, 0])
    parts = jnp.stack(jnp.split(scores, 2, -1)), jnp.stack(jnp.split(v, 2))
    (_, total, out), _ = lax.scan(block, start, parts)
    return (out / total).swapaxes(0, 1)


def attended(t, x, memory):
    q, k, v = (
        nn.DenseGeneral((heads, WIDTH // HEADS))(each).repeat(HEADS // heads, 1)
        for each, heads in ((x, HEADS), (memory, t.key_heads), (memory, t.key_heads))
    )
    if t.normed_keys:
        q, k = nn.RMSNorm()(q), nn.RMSNorm()(k)
    if t.positions == "rotary":
        q, k = rotated(q), rotated(k)
    if t.mixer == "cosine":
        q, k = (4 * y / jnp.linalg.norm(y, axis=-1, keepdims=True) for y in (q, k))
    if t.mixer == "linear":
        q, k = nn.elu(q) + 1, nn.elu(k) + 1
        sums = jnp.einsum("qhd,qhde->qhe", q, jnp.cumsum(k[..., None] * v[:, :, None], 0))
        return sums / ((q * jnp.cumsum(k, 0)).sum(-1, keepdims=True) + 1e-3)
    scores = jnp.einsum("qhd,khd->hqk", q, k) * (WIDTH // HEADS) ** -0.5
    if t.cap:
        scores = t.cap * jnp.tanh(scores / t.cap)
    if t.positions == "alibi":
        scores -= jnp.asarray(np.multiply.outer([0.5, 0.25], BEHIND), scores.dtype)
    if t.positions == "relative":
        scores += nn.Embed(5, HEADS)(BEHIND.clip(-2, 2) + 2).transpose(2, 0, 1)
    scores = masked(t.mask, scores)
    if t.mixer == "blocks":
        return in_blocks(scores, v)
    weights = nn.softmax(scores.astype(jnp.float32) if t.wide_softmax else scores)
    return jnp.einsum("hqk,khd->qhd", weights.astype(v.dtype), v)


def mixed(t, x, memory):
    if t.mixer == "flax":
        return nn.MultiHeadAttention(HEADS)(x, memory, mask=BEHIND >= 0)
    if t.mixer == "convolution":
        y = nn.Conv(WIDTH, (3,), feature_group_count=WIDTH)(nn.glu(nn.Dense(2 * WIDTH)(x)))
    elif t.mixer == "recurrent":
        keep = nn.sigmoid(nn.Dense(WIDTH)(x))
        pairs = keep, (1 - keep) * nn.Dense(WIDTH)(x)
        y = lax.scan(lambda h, pair: (h * pair[0] + pair[1],) * 2, x[0] * 0, pairs)[1]
    else:
        y = attended(t, x, memory).reshape(x.shape)
    return nn.Dense(WIDTH)(y)


ACTIVATIONS = {
    "gelu": nn.gelu,
    "erf": lambda x: nn.gelu(x, approximate=False),
    "relu": nn.relu,
    "squared": lambda x: nn.relu(x) ** 2,
    "swiglu": lambda x: nn.silu(x[..., :WIDTH]) * x[..., WIDTH:],
    "geglu": lambda x: nn.gelu(x[..., :WIDTH]) * x[..., WIDTH:],
}


def mlp(t, x):
    if t.mlp != "experts":
        return nn.Dense(WIDTH)(ACTIVATIONS[t.mlp](nn.Dense(2 * WIDTH)(x)))
    shares, chosen = lax.top_k(nn.softmax(nn.Dense(4)(x).astype(jnp.float32)), 2)
    shares = (shares / shares.sum(-1, keepdims=True)).astype(x.dtype)
    experts = ACTIVATIONS["swiglu"](nn.DenseGeneral((4, 2 * WIDTH))(x))
    return (jnp.take_along_axis(experts, chosen[..., None], 1) * shares[..., None]).sum(1)


class Layer(nn.Module):
    traits: Traits

    @nn.compact
    def __call__(self, x, memory):
        t = self.traits
        if t.place == "parallel":
            h = normed(t.norm, x)
            return x + mixed(t, h, h) + mlp(t, h), None
        for part in (lambda h: mixed(t, h, h if memory is None else memory), lambda h: mlp(t, h)):
            if t.place == "after":
                x = normed(t.norm, x + part(x))
            else:
                h = part(normed(t.norm, x))
                x += normed(t.norm, h) if t.place == "both" else h
        return x, None


class Transformer(nn.Module):
    traits: Traits

    @nn.compact
    def __call__(self, tokens):
        t, embed = self.traits, nn.Embed(VOCABULARY, WIDTH)
        x, memory, layer = embed(tokens), None, Layer
        if t.positions == "learned":
            x += nn.Embed(LENGTH, WIDTH)(PLACES)
        if t.positions == "sines":
            x += jnp.asarray(np.hstack([np.sin(ANGLES), np.cos(ANGLES)]), x.dtype)
        if t.stack == "decoder":
            memory = Layer(t)(x[::-1], None)[0]
        if t.stack == "remat":
            layer = nn.remat(Layer)
        if t.stack == "scan":
            layer = nn.scan(Layer, {"params": 0}, split_rngs={"params": True}, length=3)
        x = normed(t.norm, layer(t)(x, memory)[0])
        return embed.attend(x) if t.tied else nn.Dense(VOCABULARY)(x)


def build(name):
    """The model, its tokens, and a function that gives its weights with the matrices scaled."""
    model, rng = Transformer(ARCHITECTURES[name]), np.random.default_rng(zlib.crc32(name.encode()))
    tokens = rng.integers(VOCABULARY, size=LENGTH)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    noise = jax.tree.map(lambda x: rng.normal(size=x.shape) * WIDTH**-0.5, shapes)

    def weights(gain, dtype="float32"):
        def scaled(path, x):
            return {"scale": 1 + x, "bias": x}.get(path[-1].key, x * gain).astype(dtype)

        return jax.device_put(jax.tree_util.tree_map_with_path(scaled, noise))

    return model, tokens, weights
