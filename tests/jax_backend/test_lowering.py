"""What XLA is given: the core's custom call on a CPU, and plain operations anywhere else."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lowbit
from tests.jax_backend.common import encode, expected, noise, same


def everything(x, key):
    codes = encode(x, key)
    return (
        codes,
        lowbit.decode(codes, "e4m3"),
        lowbit.cast(x, jnp.bfloat16, rounding="stochastic", key=key),
        lowbit.round_to(x, "e2m1"),
        lowbit.random_bits(x, key=key),
        lowbit.unpack(lowbit.pack(codes & 15, "e2m1"), "e2m1"),
    )


def lowered(platform):
    traced = jax.jit(everything).trace(noise(8, 32), jax.random.PRNGKey(0))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_cpu_calls_the_core_and_never_python():
    assert lowered("cpu").count("custom_call @lowbit_convert") == 5
    assert "callback" not in lowered("cpu")


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_an_accelerator_gets_no_call_and_no_64_bit_integer(platform):
    text = lowered(platform)
    assert "stablehlo.xor" in text
    assert "custom_call" not in text
    assert "xi64>" not in text
    assert "xui64>" not in text


def test_an_exported_program_runs_without_lowbit(tmp_path):
    x, key = noise(8, 30), jax.random.PRNGKey(5)
    exported = jax.export.export(jax.jit(everything), platforms=("cpu", "cuda", "tpu"))(x, key)
    assert all(map(same, exported.call(x, key), everything(x, key)))
    (tmp_path / "program").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", x)
    code = """if True:
        import jax.export, numpy as np
        program = jax.export.deserialize(bytearray(open("program", "rb").read()))
        np.save("codes.npy", program.call(np.load("x.npy"), jax.random.PRNGKey(6))[0])
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert same(np.load(tmp_path / "codes.npy"), expected(x, 6))


@pytest.mark.parametrize("shape", ["a, 32", "a, 5", "3, a", "a, b"])
def test_export_with_symbolic_shapes(shape):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: encode(x, 9, 2**32 - 20)))(like)
    for a, b in ((1, 1), (7, 33)):
        x = noise(*({"a": a, "b": b}.get(size) or int(size) for size in shape.split(", ")))
        assert same(exported.call(x), expected(x, 9, 2**32 - 20))


@pytest.mark.parametrize(
    "fault", ["jax.ffi.register_ffi_target = lambda *_, **__: 1 / 0", "_core.xla_handlers = dict"]
)
def test_without_the_binding_it_warns_once_and_gives_the_same_bytes(fault):
    code = f"""if True:
        import warnings, jax, lowbit
        from lowbit import _core
        {fault}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for size in (3, 4):
                bits = lowbit.random_bits(jax.numpy.zeros(size), key=0)
        print(sum("portable path" in str(each.message) for each in caught), *bits.tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output == "1 52674 10288 29644 43466\n"
