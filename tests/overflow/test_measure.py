"""The watcher's view of an array, against a real cast by ml_dtypes."""

import numpy as np
import pytest

import lowbit
from lowbit.overflow import _ops
from lowbit.overflow._watching.measure import gauge
from tests.frameworks import dtype_of


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("bfloat16", "float16"), ("float16", "float8_e5m2"), ("float32", "float16"), ("float16",) * 2],
)
def test_a_measure_counts_what_a_cast_gives(eager_framework, isa, dtype, target):
    random = np.random.default_rng(0)
    size = np.dtype(dtype_of(dtype)).itemsize
    x = random.integers(0, 256, 40_003 * size, np.uint8).view(dtype_of(dtype))
    scale, array = gauge(dtype, lowbit.as_format(target)), eager_framework.array(x)
    words = _ops.survey(lowbit.backend_of(array), array, scale.edges)
    found = scale.read(words.tolist(), x.size)
    with np.errstate(all="ignore"):
        cast, x = x.astype(dtype_of(target)).astype(float), x.astype(float)
    assert found[:5] == (
        x.size,
        *map(np.sum, (cast != cast, cast == np.inf, cast == -np.inf, cast == 0)),
    )
    assert found.over == np.sum(np.isinf(cast) & np.isfinite(x))
    assert found.under == np.sum((cast == 0) & (x != 0))
    assert found.absmax == abs(x[np.isfinite(x)]).max()
