"""AdamW's step for a tree of parameters.

A leaf with bfloat16 moments and 16-bit weights, or with an 8-bit state, takes one operator, which
the core runs in a single pass. Any other takes optax's own step in float32, and is rounded after.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lowbit import rounding
from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.jax_backend import _keys, _register
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend.optim import _blocks, _leaves
from lowbit.jax_backend.optim._blocks import AdamState8
from lowbit.jax_backend.optim._leaves import Path, is_narrow, widened
from lowbit.optimizers import _ops, _rounding
from lowbit.optimizers._blocks import row_axes, scales_shape
from lowbit.optimizers._rules import OptaxAdam

_register.register(ARRAYS, _ops.UPDATE)


class _Leaf(NamedTuple):
    path: Path
    weights: Array
    gradients: Array
    decays: bool
    state: Sequence[Array]


@dataclass(frozen=True)
class AdamW:
    learning_rate: optax.ScalarOrSchedule
    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    eps_root: ArrayLike
    mu_dtype: DTypeLike | None
    weight_decay: optax.ScalarOrSchedule
    mask: object
    nesterov: bool
    seed: ArrayLike
    in_blocks: bool

    def init(self, params: optax.Params) -> optax.OptState:
        jax.tree.map(lambda x: _leaves.check_dtype("each parameter", jnp.result_type(x)), params)
        if self.in_blocks:  # optax's moments would be four times as large, if only for a moment.
            adam, *rest = self._optax(None if self.mask is None else []).init([])
            return (_blocks.zeros(adam.count, params), *rest)
        adam, *rest = self._optax(self.mask).init(params)
        mu = jax.tree.map(lambda x: x.astype(self._moment_dtypes(x)[0]), adam.mu)
        nu = jax.tree.map(lambda x: x.astype(self._moment_dtypes(x)[1]), adam.nu)
        return (adam._replace(mu=mu, nu=nu), *rest)

    def update(
        self, gradients: optax.Updates, state: Any, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        _leaves.require_params(params)
        adam, *rest = state
        tree, leaves = self._flattened(gradients, adam, params)
        count = optax.safe_increment(adam.count)
        key, numbers = _leaves.step_key(self.seed, count), self._numbers(count, rest)
        if isinstance(adam, AdamState8):
            is_readable = _blocks.is_readable(adam)
            numbers = [jnp.where(is_readable, each, jnp.nan) for each in numbers]

        results: list[Sequence[Array | None]] = [[None, *leaf.state] for leaf in leaves]
        others = {}
        for place, leaf in enumerate(leaves):
            if leaf.gradients is None:
                continue
            if self.in_blocks or (numbers and _fits_operator(leaf)):
                results[place] = _stepped(leaf, numbers[leaf.decays], key)
            else:
                others[place] = leaf
        wide, rest = self._stepped_by_optax([*others.values()], adam.count, rest)
        for (place, leaf), each in zip(others.items(), wide):
            results[place] = _written(leaf, key, *each)

        updates, *trees = (
            tree.unflatten([each[i] for each in results]) for i in range(5 if self.in_blocks else 3)
        )
        make = _blocks.new_state if self.in_blocks else optax.ScaleByAdamState
        return updates, (make(count, *trees), *rest)

    def _optax(self, mask: object) -> optax.GradientTransformationExtraArgs:
        return optax.adamw(
            self.learning_rate, self.b1, self.b2, self.eps, self.eps_root, None, self.weight_decay,
            mask, nesterov=self.nesterov,
        )  # fmt: skip

    def _moment_dtypes(self, x: Array) -> tuple[DTypeLike, DTypeLike]:
        dtype = _rounding.NARROW_MOMENTS if is_narrow(x.dtype) else x.dtype
        return dtype if self.mu_dtype is None else self.mu_dtype, dtype

    def _flattened(self, gradients: Any, adam: Any, params: Any) -> tuple[Any, list[_Leaf]]:
        """The tree's structure, and its leaves with the kind of state that this optimizer keeps."""
        found, tree = jax.tree_util.tree_flatten_with_path(gradients, is_leaf=_leaves.is_none)
        mask = True if self.mask is None else self.mask
        if callable(mask) and all(map(callable, jax.tree.leaves(mask))):  # A module is a tree.
            mask = mask(gradients)
        decays = jax.tree.map(
            lambda each, below: jax.tree.map(lambda _: each, below),
            mask, gradients, is_leaf=_leaves.is_none,
        )  # fmt: skip
        trees = params, decays, *(adam[1:5] if isinstance(adam, AdamState8) else (adam.mu, adam.nu))
        columns = map(cast(Any, tree).flatten_up_to, trees)
        leaves = []
        for (path, x), weights, decay, *state in zip(found, *columns):
            if state[0] is None:
                state = [None] * (4 if self.in_blocks else 2)
            elif self.in_blocks and len(state) == 2:
                _blocks.check_parameter(state[0])
                state = _blocks.encoded(*state)
            elif not self.in_blocks and len(state) == 4:
                dtypes = self._moment_dtypes(jnp.asarray(weights))
                state = [m.astype(dtype) for m, dtype in zip(_blocks.decoded(*state), dtypes)]
            leaves.append(_Leaf(path, weights, x, bool(decay), state))
        return tree, leaves

    def _numbers(self, count: Array, rest: Sequence[optax.OptState]) -> list[Array]:
        """An `OptaxAdam` without weight decay and one with it, or none unless all are scalars."""
        weight_decay, rate = (
            setting(*jax.tree.leaves(state)) if callable(setting) else setting
            for setting, state in zip((self.weight_decay, self.learning_rate), rest)
        )
        b1, b2 = self.b1, self.b2
        numbers = b1, 1 - b1, b2, 1 - b2, self.eps_root, self.eps, weight_decay, rate
        if not any(map(np.ndim, numbers)):
            return _rules(count, self.nesterov, *numbers)
        if self.in_blocks:
            raise ValueError("state_bits=8 takes scalar hyperparameters, got an array of them")
        return []

    def _stepped_by_optax(
        self, leaves: list[_Leaf], count: Array, rest: Sequence[optax.OptState]
    ) -> tuple[list[tuple[Array, ...]], Sequence[optax.OptState]]:
        """Each leaf's step and moments in float32, and the rest of the new state."""
        gradients, weights, mu, nu = (
            [widened((leaf.gradients, leaf.weights, *leaf.state)[i]) for leaf in leaves]
            for i in range(4)
        )
        wide = self._optax(None if self.mask is None else [leaf.decays for leaf in leaves])
        state = optax.ScaleByAdamState(count, mu, nu), *rest
        steps, (adam, *rest) = wide.update(gradients, state, weights)
        return list(zip(steps, adam.mu, adam.nu)), rest


@functools.partial(jax.jit, static_argnums=1)
def _rules(count: Array, nesterov: bool, *numbers: Array) -> list[Array]:
    b1, rest1, b2, rest2, eps_root, eps, weight_decay, rate = map(jnp.float32, numbers)
    of_first, of_gradient = 1 / (1 - b1**count), jnp.float32(0)
    if nesterov:
        of_first, of_gradient = b1 / (1 - b1 ** optax.safe_increment(count)), rest1 * of_first
    shared = b1, rest1, b2, rest2, of_first, of_gradient, 1 / (1 - b2**count), eps_root, eps
    return [jnp.stack([*shared, decay, -rate]) for decay in (jnp.float32(0), weight_decay)]


def _fits_operator(leaf: _Leaf) -> bool:
    is_usual = all(x.dtype == _rounding.NARROW_MOMENTS for x in leaf.state)
    return (
        is_usual
        and _leaves.is_narrow_array(leaf.weights)
        and jnp.result_type(leaf.gradients).itemsize <= 4
    )


def _stepped(leaf: _Leaf, numbers: Array, key: Array) -> list[Array]:
    weights, state = jnp.asarray(leaf.weights), list(map(jnp.asarray, leaf.state))
    gradients = jnp.asarray(leaf.gradients)
    gradients = gradients.astype(jnp.result_type(gradients, weights))
    if gradients.dtype.itemsize > max(weights.dtype.itemsize, 4):
        gradients = gradients.astype(jnp.float32)
    axes = row_axes(weights.shape) if len(state) == 4 else None
    wanted = [weights.shape] * 3 + ([] if axes is None else [scales_shape(weights.shape, axes)] * 2)
    found = [x.shape for x in (gradients, *state)]
    if found != wanted or (axes is not None and any(x.dtype != jnp.uint8 for x in state)):
        raise ValueError(
            f"{jax.tree_util.keystr(leaf.path) or 'params'} has the shape {weights.shape}, but its "
            f"gradient and state are {[str(jax.typeof(x)) for x in (gradients, *state)]}: take the "
            "state from this optimizer's init, and don't convert it"
        )
    origin = key, _keys.checked_offset(_leaves.offset(leaf.path))
    return _operator(axes, origin, [weights, gradients, *state, numbers])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _operator(axes: int | None, origin: object, arrays: list[Array]) -> list[Array]:
    return ARRAYS._run(_ops.UPDATE, Call(axes, arrays, Stream(origin, aligned=True)))


@_operator.defjvp
def _(axes: int | None, primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
    """Rounding counts as a change of dtype, and codes as constants."""

    def unrounded(*arrays: Array) -> list[Any]:
        wide = _ops.widened(ARRAYS, arrays[:-1], axes)
        return OptaxAdam(*arrays[-1]).apply(jnp, *wide)

    results = _operator(axes, *primals)
    slopes = jax.jvp(unrounded, primals[1], tangents[1])[1][: 3 if axes is None else 1]
    constant = [np.zeros(x.shape, jax.dtypes.float0) for x in results[len(slopes) :]]
    return results, [*(x.astype(like.dtype) for x, like in zip(slopes, results)), *constant]


def _written(leaf: _Leaf, key: Array, step: Array, mu: Array, nu: Array) -> list[Array]:
    """One parameter's update and moments, from wide ones. The old moments give the dtypes."""
    (old_mu, old_nu), dtype = leaf.state, jnp.result_type(leaf.weights)
    if not any(map(is_narrow, (dtype, old_mu.dtype, old_nu.dtype))):
        return [step, mu, nu]
    if old_nu.dtype == jnp.float16:
        raise TypeError(
            f"the second moment of {jax.tree_util.keystr(leaf.path)} is float16, in which it would "
            "vanish: take the state from this optimizer's init, or convert it to bfloat16"
        )
    weights = jnp.asarray(leaf.weights)
    random = rounding.random_bits(weights, key=key, offset=_leaves.offset(leaf.path))
    if is_narrow(dtype):
        step = _leaves.update(weights, step, random).astype(jnp.result_type(leaf.gradients, dtype))
    return [
        step,
        _leaves.rounded(mu, random, old_mu.dtype, 1),
        _leaves.rounded(nu, random, old_nu.dtype, 2),
    ]
