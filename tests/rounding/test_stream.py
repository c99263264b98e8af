"""The random stream, which can never change."""

import hashlib

import numpy as np
import pytest

import lowbit
from lowbit import _chunks
from lowbit.rounding import _generator
from tests.rounding import reference
from tests.rounding.reference import assert_same

# The known answers that D. E. Shaw Research publishes with Random123: (counter + key, rounds).
ZEROS, ONES = "00000000 " * 8, "ffffffff " * 8
PI = "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 082efa98 ec4e6c89"
PUBLISHED = {
    (ZEROS, 13): "531c7e4f 39491ee5 2c855a92 3d6abf9a",
    (ONES, 13): "c4189358 1c9cc83a d5881c67 6a0a89e0",
    (PI, 13): "4aa71d8f 734738c2 431fc6a8 ae6debf1",
    (ZEROS, 20): "9c6ca96a e17eae66 fc10ecd4 5256a7d8",
    (ONES, 20): "2a881696 57012287 f6c7446e a16a6732",
    (PI, 20): "59cd1dbb b8879579 86b5d00c ac8b6d84",
}


@pytest.mark.parametrize(("given", "rounds"), PUBLISHED)
def test_threefry_gives_the_published_answers(given, rounds):
    words = np.array([int(word, 16) for word in given.split()], np.uint32)
    signed = words.view(np.int32)[:, None]
    for result in (
        reference.threefry4x32(words[:4], words[4:], rounds),
        _generator.threefry4x32(signed[:4], signed[4:], rounds),
    ):
        assert " ".join(f"{int(w[0]) % 2**32:08x}" for w in result) == PUBLISHED[given, rounds]


def test_the_stream_is_pinned(isa):
    assert lowbit.random_bits(np.empty(4), key=0).tolist() == [52674, 10288, 29644, 43466]
    bits = lowbit.random_bits(np.empty(2**16), key=0x0123456789ABCDEF, offset=2**40 + 5)
    assert hashlib.sha256(bits.astype("<u2").tobytes()).hexdigest()[:16] == "c70c1436fa53d806"


# Where the index, the block's number or the whole stream wraps around.
OFFSETS = [0, 1, 15, 16, 2**31 - 7, 2**32 - 100, 2**36 - 160, 2**36 - 3, 2**63 - 50, 2**64 - 77]


@pytest.mark.parametrize("offset", OFFSETS)
def test_offsets_on_every_instruction_set(offset, isa):
    got = lowbit.random_bits(np.empty((7, 100)), key=2**64 - 1, offset=offset)
    assert_same(got, reference.random_bits((7, 100), 2**64 - 1, offset))


@pytest.mark.parametrize("portable", [False, True])
def test_keys_and_offsets_in_every_framework(portable, framework, use_isa):
    if portable:
        use_isa("portable")
    places = [(0, 0), (2**31, 2**32 - 100), (2**63, 2**36 - 160), (2**64 - 1, 2**64 - 77)]
    results = framework.run(
        lambda x: tuple(lowbit.random_bits(x, key=key, offset=offset) for key, offset in places),
        np.zeros((3, 70), np.int8),
    )
    for got, (key, offset) in zip(results, places):
        assert_same(got, reference.random_bits((3, 70), key, offset))


@pytest.mark.parametrize("shape", [(1000,), (3, 333), (9, 7, 16), (2, 1, 5, 130)])
@pytest.mark.parametrize("offset", [0, 2**32 - 500])
def test_the_portable_paths_chunks_do_not_show(shape, offset, use_isa, monkeypatch):
    use_isa("portable")
    monkeypatch.setattr(_chunks, "CHUNK", 100)
    got = lowbit.random_bits(np.empty(shape), key=5, offset=offset)
    assert_same(got, reference.random_bits(shape, 5, offset))
