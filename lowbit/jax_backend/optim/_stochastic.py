"""Has any optax transformation compute on float32 copies, and rounds what it writes.

Resumed runs depend on the bits. Each write draws its own from the random stream at the step's key,
at the offset of its path: a parameter's in its tree, or a state array's from `inner_state` on.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lowbit import rounding
from lowbit._typing import DType
from lowbit.jax_backend.optim import _leaves, _order
from lowbit.jax_backend.optim._leaves import Path, is_narrow_array, widened
from lowbit.optimizers import _rounding

if TYPE_CHECKING:
    import optax

# States that stay in float32. The largest of noisy values is too large, a difference of two may
# turn negative under a root, and differences between steps are swamped by noise.
_DELICATE = (
    "ScaleByAmsgradState",
    "ScaleByRStdDevState",
    "ScaleByRStdDevWithCountState",
    "ScaleByLBFGSState",
    "ScaleByBacktrackingLinesearchState",
    "ScaleByZoomLinesearchState",
)


class StochasticState(NamedTuple):
    """The state of `stochastic`: how many steps have drawn bits, and the optimizer's own state.

    >>> import optax
    >>> from lowbit.jax_backend.optim import stochastic
    >>> state = stochastic(optax.adam(1e-3)).init(jnp.ones(8, jnp.float16))
    >>> print(state.rounding_step, state.inner_state[0].nu.dtype)
    0 bfloat16
    """

    rounding_step: Array
    inner_state: optax.OptState


StochasticState.__module__ = "lowbit.jax_backend.optim"  # Pickles name it.


@dataclass(frozen=True)
class Stochastic:
    inner: optax.GradientTransformationExtraArgs
    seed: ArrayLike

    def init(self, params: optax.Params) -> StochasticState:
        """An array is bfloat16 where the optimizer itself would have given it 16 bits."""

        def kept(path: Path, wide: Any, own: object) -> object:
            if _is_delicate(wide):
                return wide
            _refuse_narrow(path, wide)
            return wide.astype(_rounding.NARROW_MOMENTS) if _is_kept_narrow(own) else wide

        jax.tree.map(lambda x: _leaves.check_dtype("each parameter", jnp.result_type(x)), params)
        states = (
            self.inner.init(jax.tree.map(widened, params)),
            jax.eval_shape(self.inner.init, params),
        )
        inner_state = jax.tree_util.tree_map_with_path(kept, *states, is_leaf=_is_delicate)
        return StochasticState(jnp.zeros((), jnp.uint32), inner_state)

    def update(
        self, gradients: optax.Updates, state: Any, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, StochasticState]:
        _leaves.require_params(params)
        if not isinstance(state, StochasticState):  # The optimizer's own, from before.
            state = StochasticState(jnp.zeros((), jnp.uint32), state)
        arguments, extra = jax.tree.map(widened, ((gradients, state.inner_state, params), extra))
        steps, inner_state = self.inner.update(*arguments, **extra)
        count = state.rounding_step + 1
        with_paths = jax.tree_util.tree_map_with_path
        writes = (
            with_paths(_weights_write, steps, params, is_leaf=_leaves.is_none),
            with_paths(_state_write, inner_state, state.inner_state, is_leaf=_is_whole),
        )
        _round_all(_leaves.step_key(self.seed, count), jax.tree.leaves(writes))
        updates, inner_state = jax.tree.map(
            lambda x: x.result() if type(x) is _Write else x, writes
        )
        return updates, StochasticState(count, inner_state)


@dataclass
class _Write:
    """An array that is to be rounded. For weights the result is the update that leads there."""

    path: Path
    exact: Array
    dtype: DType
    before: Array | None = None
    rounded: Array = field(init=False)

    def result(self) -> Array:
        if self.before is None:
            return self.rounded
        update = jnp.where(jnp.isinf(self.before), 0, widened(self.rounded) - self.before)
        return update.astype(self.rounded.dtype)


def _weights_write(path: Path, step: Array | None, parameter: Array) -> _Write | Array | None:
    if step is None or not is_narrow_array(parameter):
        return step
    before = widened(jnp.asarray(parameter))
    return _Write(path, before + step, parameter.dtype, before)


def _state_write(path: Path, new: Any, old: object) -> object:
    if _is_whole(new):
        return old if new is None else new
    _refuse_narrow(path, new)
    if not _is_kept_narrow(old):
        return new
    return _Write((jax.tree_util.GetAttrKey("inner_state"), *path), new, jnp.bfloat16)


def _round_all(key: Array, leaves: list[object]) -> None:
    """A parameter at a time, with the state whose path ends in its own. Weights come first."""
    groups: dict[Path, list[_Write]] = {}
    for write in leaves:
        if type(write) is _Write:
            ends = [write.path[i:] for i in range(len(write.path) + 1) if write.before is None]
            owner = next((end for end in ends if end in groups), write.path)
            groups.setdefault(owner, []).append(write)
    done: list[Array] = []
    for group in groups.values():
        exact, done = _order.after(done, [write.exact for write in group]), []
        for write, x in zip(group, exact):
            # Only once the weights are done with the old state can XLA write the new one over it.
            (late_key,), offset = _order.after(done[-1:], [key]), _leaves.offset(write.path)
            write.rounded = rounding.cast(
                x, write.dtype, rounding="stochastic", key=late_key, offset=offset
            )
            done.append(write.rounded)


def _refuse_narrow(path: Path, x: object) -> None:
    if is_narrow_array(x):
        raise TypeError(
            f"stochastic can't serve an optimizer that itself rounds its state"
            f"{jax.tree_util.keystr(path)} to {jnp.result_type(x)}: leave out the argument that "
            "asks for that, such as mu_dtype. The state of 16-bit parameters is bfloat16 anyway"
        )


def _is_kept_narrow(x: Any) -> bool:
    """Scalars, such as a learning rate's factor, are not."""
    return is_narrow_array(x) and x.size > 1


def _is_delicate(x: object) -> bool:
    return type(x).__name__ in _DELICATE


def _is_whole(x: object) -> bool:
    return x is None or _is_delicate(x)
