"""The operator behind `tensor_stats`, `detect_overflow` and the watchers' measurements."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowbit import _native
from lowbit._native import Host
from lowbit._op import Call, Launch, Op, Result
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE
from lowbit.overflow import _survey


class Question(NamedTuple):
    """`edges` are codes of the array's dtype, in rising order."""

    edges: tuple[int, ...]

    def to_text(self) -> str:
        return " ".join(map(str, self.edges))

    @staticmethod
    def from_text(text: str) -> Question:
        return Question(tuple(map(int, text.split())))


class _Survey(Op[Question]):
    """Gives each example's answer, as `_survey` describes it."""

    name = "survey"
    waits = True  # For its table of edges.
    parse = staticmethod(Question.from_text)
    reduces = True

    def check(self, backend: Backend, call: Call[Question]) -> None:
        (x,) = call.arrays
        if backend.dtype_name(x) not in _BY_DTYPE:
            raise TypeError(f"x must have a real float dtype, got {x.dtype}")

    def results(self, backend: Backend, call: Call[Question]) -> list[Result]:
        shape, dtype = call.arrays[0].shape, _survey.count_dtype(backend)
        if dtype == "int32" and math.prod(shape[call.examples :]) >= 2**31:
            raise ValueError(
                f"the array has {math.prod(shape)} elements, too many to count in int32: set "
                "jax_enable_x64, or pass it in parts"
            )
        return [((*shape[: call.examples], _survey.EDGES + len(call.plan.edges)), dtype)]

    def portable(self, backend: Backend, call: Call[Question]) -> list[Array]:
        (x,), ((shape, dtype),) = call.arrays, self.results(backend, call)
        if 0 in x.shape:
            return [backend.xp.zeros(shape, dtype=backend.dtype(dtype), device=backend.device(x))]
        function = functools.partial(_survey.portably, backend, call.plan.edges)
        for _ in range(call.examples):
            function = functools.partial(backend._map, function)
        return [function(x)]

    def fits_core(self, call: Call[Question]) -> bool:
        return True

    def core(self, host: Host, call: Call[Question], out: Sequence[Array], is_new: bool) -> None:
        (x,), (answers,) = call.arrays, out
        for example in np.ndindex(*x.shape[: call.examples]):
            np.asarray(answers)[example] = in_core(host, x[(*example, ...)], call.plan.edges)

    def custom_call(self, backend: Backend, call: Call[Question], launch: Launch) -> list[Array]:
        fields = np.array(_fields(backend.dtype_name(call.arrays[0]), call.plan.edges), np.int64)
        return launch(self.results(backend, call), *call.arrays, question=fields)


SURVEY = _Survey()


def survey(backend: Backend, x: Array, edges: tuple[int, ...] = ()) -> Array:
    """The answer for the float array `x`, which may be sparse, nested or sharded."""
    values, unstored = backend._stored_values(x)
    (answer,) = backend._run(SURVEY, Call(Question(edges), [values]))
    if not unstored:
        return answer
    zeros = [place == _survey.ZERO for place in range(_survey.EDGES)] + [e == 0 for e in edges]
    return answer + backend.xp.asarray(zeros, device=backend.device(answer)) * unstored


def survey_if_known(backend: Backend, x: Array, edges: tuple[int, ...]) -> list[int] | Array:
    """The answer as a list, or as an array if it is known only when a traced program runs."""
    host = backend._host(x)
    if host is not None:
        return in_core(host, x, edges)
    answer = survey(backend, x, edges)
    return backend._known_integers(answer) or answer


def in_core(host: Host, x: Array, edges: tuple[int, ...]) -> list[int]:
    kernel = compiled(host.dtype_name(x), edges)
    strides, in_bytes = host.strides(x), host.strides_in_bytes
    return kernel.run(host.address(x), x.shape, strides, in_bytes, host.threads())


@functools.lru_cache(maxsize=256)
def compiled(dtype: str, edges: tuple[int, ...]) -> _native.core.Survey:
    return _native.core.Survey(_fields(dtype, edges))


def _fields(dtype: str, edges: Sequence[int]) -> list[int]:
    """Those of the struct Question in core_cpp/kernels/overflow/tally.h."""
    fmt = _BY_DTYPE[dtype]
    item_size, lone_nan = (fmt.bits + 7) // 8, fmt.specials == "fnuz"
    return [item_size, _survey.magnitude_mask(fmt), fmt._max_code, fmt.has_inf, lone_nan, *edges]
