"""A key gives the bytes that it gave in each release."""

import pytest

from tests.frameworks import FRAMEWORKS
from tests.release import each_release, keyed, recorded


def differing(release, table, run):
    """The recorded cases for which `run` gives other bytes today."""
    digests = recorded(release, "bytes.json")[table]
    assert digests
    return [case for case in digests if run(case) != digests[case]]


@each_release
@pytest.mark.parametrize(
    "name",
    [
        "torch",
        "jax-jitted",
        *(pytest.param(n, marks=pytest.mark.whole) for n in ("jax", "torch-compiled")),
    ],
)
def test_quantization_in_each_framework(release, name):
    assert not differing(release, "quantization", lambda x: keyed.quantization(x, FRAMEWORKS[name]))


@each_release
def test_quantization_on_each_instruction_set(release, isa):
    numpy = FRAMEWORKS["numpy"]
    assert not differing(release, "quantization", lambda case: keyed.quantization(case, numpy))


@each_release
def test_torch_optimizers(release, isa):
    assert not differing(release, "torch optimizers", lambda case: keyed.TORCH_OPTIMIZERS[case]())


@each_release
def test_jax_optimizers(release):
    assert not differing(release, "jax optimizers", lambda case: keyed.JAX_OPTIMIZERS[case]())


@each_release
def test_convert_of_a_tensor_of_two_pieces(release, tmp_path):
    source = keyed.conversion_source(tmp_path)
    assert not differing(release, "convert", lambda target: keyed.conversion(target, source))
