"""What the running program keeps of its measurements, in arrays whose size is fixed.

A block's surveys make one table. In a loop the tables are merged: the log keeps each field's
extreme, and for each site the rows of the first step at which each kind of trouble showed. So if
``c * 10`` overflows on turn 4 of 1000, `when` holds 4 and `rows` the surveys of `c` and the product
on that turn. The devices of a shard_map are merged in the same way.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._overflow._nodes import Block, Node, Probe, Step
from lowbit.overflow import _survey
from lowbit.overflow._survey import LARGEST, NAN, NEGATIVE_INF, POSITIVE_INF, SMALLEST, ZERO
from lowbit.overflow._watching.families import PRODUCTS, SHRINKING, repeats
from lowbit.overflow._watching.measure import BEYOND, NOT_LOST, TALLY_LENGTH, of_number
from lowbit.overflow._watching.origins import LEAST_SHARE

_SIGNS = 4  # NaN, inf, some underflow, and underflow of nearly everything.
NEVER = -1


class Log(NamedTuple):
    runs: Any
    cut: Any  # Whether it is a loop's condition, and was overruled.
    table: Any  # [probe, field of its survey]
    when: Any = None  # [site, sign, loop]: the iteration of each loop around the block.
    rows: Any = None  # [site, sign, one of `probes_of(site)`, field]


Logs = dict[int, Log]  # By the block's number.


def probes_of(step: Step, node: Node) -> list[Probe | None]:
    return [node.probe, node.exact, *(each.probe for each in step.inputs)]


def _width(block: Block) -> int:
    return max((len(probes_of(*site)) for site in block.sites), default=2)


def _blank(*shape: int) -> NDArray[np.int_]:
    """Surveys of nothing."""
    return np.zeros((*shape, TALLY_LENGTH), _survey.count_dtype(ARRAYS))


def _empty(block: Block) -> Log:
    log = Log(np.int32(0), np.False_, _blank(len(block.probes)))
    if not block.repeats:
        return log
    shape = (len(block.sites), _SIGNS)
    when = np.full((*shape, len(block.repeats)), NEVER, np.int32)
    return log._replace(when=when, rows=_blank(*shape, _width(block)))


def empty(block: Block) -> Logs:
    return {each.number: _empty(each) for each in block.nested()}


def record(block: Block, surveys: dict[Probe, Any], clock: tuple[jax.Array, ...]) -> Log:
    """The log of one run of `block`. `clock` has the iteration of each loop around it."""
    sites = block.sites if block.repeats else []
    used = (probe for site in sites for probe in probes_of(*site) if probe is not None)
    probes = list(dict.fromkeys([*block.probes, *used]))
    table = jnp.concatenate([*(surveys[probe] for probe in probes), _blank()])
    table = table.reshape(-1, TALLY_LENGTH)
    if not sites:
        return _empty(block)._replace(runs=np.int32(1), table=table[: len(block.probes)])
    places, width = {probe: i for i, probe in enumerate(probes)}, _width(block)
    index = np.full((len(sites), width), len(probes), np.int32)
    for i, site in enumerate(sites):
        found = [places.get(probe, len(probes)) for probe in probes_of(*site)]  # type: ignore[arg-type]
        index[i, : len(found)] = found
    rows = table[index]
    shown = _signs(sites, rows, np.array([*(probe.size for probe in probes), 0])[index])
    when = jnp.where(shown[..., None], jnp.stack(clock), NEVER)
    rows = jnp.broadcast_to(rows[:, None], (len(sites), _SIGNS, width, TALLY_LENGTH))
    return Log(np.int32(1), np.False_, table[: len(block.probes)], when, rows)


def _signs(sites: list[tuple[Step, Node]], rows: jax.Array, sizes: NDArray[np.int_]) -> jax.Array:
    """Which steps are worth keeping for `origins.find`, which decides."""
    reach = np.zeros(sizes.shape, np.float32)
    literal = np.zeros((len(sites), 3), np.float32)
    for i, (step, _) in enumerate(sites):
        for j, node in enumerate(step.inputs, 2):
            reach[i, j] = repeats(step.family, sizes[i, j], sizes[i, 0])
            if node.literal is not None and node.literal.dtype.kind in "fV" and not node.aval.shape:
                number = of_number(float(node.literal))
                literal[i] += sizes[i, 0] * np.array([number.nan, number.inf, number.zero])

    def constant(rule: Callable[[Step, Node], float]) -> NDArray[Any]:
        return np.array([rule(step, node) for step, node in sites])

    bad = rows[..., NAN] + rows[..., POSITIVE_INF] + rows[..., NEGATIVE_INF]
    zero = sizes - bad - rows[..., NOT_LOST]
    counts = jnp.stack([rows[..., NAN], bad - rows[..., NAN] + rows[..., BEYOND], zero], -1)
    new = counts[:, 0] - literal - (counts * reach[..., None]).sum(1)
    rounded = constant(lambda _, node: node.exact is not None)
    over = rounded & (rows[:, 1, BEYOND] > 0)
    under = jnp.where(constant(lambda _, n: n.exact is not None), zero[:, 1] - rows[:, 1, ZERO], 0)
    by_counts = jnp.where(constant(lambda step, _: step.family in PRODUCTS), new[:, 2], 0)
    fed = ((rows[:, 2:, LARGEST] > 0) | (sizes[:, 2:] == 0)).all(1)  # No operand is all zeros.
    vanished = (zero[:, 0] == sizes[:, 0]) & fed
    lost = jnp.maximum(jnp.maximum(under, by_counts), vanished)
    lost *= constant(lambda step, _: step.family in SHRINKING)
    some = (lost > 0) & (lost >= LEAST_SHARE * (sizes[:, 0] - zero[:, 0] + lost))
    tiny = rows[:, 0, LARGEST] < constant(lambda _, n: n.probe.gauge.normal_edge if n.probe else 0)
    return jnp.stack([new[:, 0] > 0, over | (new[:, 1] > 0), some, some & tiny], -1)


def merge(earlier: Logs, later: Logs) -> Logs:
    return {**earlier, **{key: _merged(earlier[key], log) for key, log in later.items()}}


def _merged(old: Log, new: Log) -> Log:
    least = (np.arange(TALLY_LENGTH) == SMALLEST) & (old.table > 0) & (new.table > 0)
    table = jnp.where(least, jnp.minimum(old.table, new.table), jnp.maximum(old.table, new.table))
    seen = old.when[..., :1] != NEVER
    rows = jnp.where(seen[..., None], old.rows, new.rows)
    when = jnp.where(seen, old.when, new.when)
    return Log(old.runs + new.runs, old.cut | new.cut, table, when, rows)


def across(logs: Logs, axes: tuple[str, ...]) -> Logs:
    """Inside shard_map: one log for all devices, with the rows of the first to show each sign."""

    def fold(old: Log, new: Log) -> tuple[Log, None]:
        lead = jnp.argmax(old.when != new.when, -1, keepdims=True)
        sooner = jnp.take_along_axis(new.when < old.when, lead, -1) & (new.when != NEVER)
        merged = _merged(old._replace(when=jnp.where(sooner, NEVER, old.when)), new)
        return merged._replace(runs=jnp.maximum(old.runs, new.runs)), None

    everyones = jax.tree.map(lambda x: lax.all_gather(jnp.asarray(x), axes), logs)
    return {
        key: lax.scan(fold, jax.tree.map(lambda x: x[0], log), log)[0]
        for key, log in everyones.items()
    }
