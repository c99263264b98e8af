"""A quantized array, and its stored form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NoReturn, cast

from lowbit._arguments import is_int, kind_of
from lowbit._conversion import FLOAT_DTYPES
from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import Array, ArrayT, DType
from lowbit.backend import Backend
from lowbit.formats import _DTYPE_NAMES, Format, FormatLike
from lowbit.quantization import _indexing, _native, _plan
from lowbit.quantization._indexing import Packed
from lowbit.quantization._ops import DEQUANTIZE
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import Scheme, as_scheme, from_spec
from lowbit.rounding import _checks, decode
from lowbit.rounding._api import result_dtype

PART_NAMES = ("codes", "stored_scales", "global_scale")
_VERSION = "lowbit.QTensor/1"


class QTensor(Generic[ArrayT]):
    """Codes and the scales of their blocks: value = code's value * scale * global scale.

    `quantize` makes one. It is a pytree in torch and JAX, and can be indexed and pickled. To make
    one from stored parts, which it shares and doesn't copy:

    Args:
        codes: uint8, as `pack` gives them for a format of under 8 bits; uint16 above 8 bits. The
            framework's own dtype for a format of 8 or 16 bits is taken too.
        scales: The stored scales: float32, or else codes of the scale format, or the framework's
            own dtype for it. Each axis counts blocks. If one block is the whole array it is a
            scalar, or has the first axes of the values, as under vmap.
        scheme: A `Scheme` or its name.
        shape: That of the values. By default, packed rows are taken to be full.
        global_scale: A float32 scalar array, if the scheme has one. It multiplies.
        dtype: What `dequantize` gives by default.

    >>> import numpy as np
    >>> codes, scales = np.array([[0x21, 0x0F]], np.uint8), np.array([[128]], np.uint8)
    >>> q = QTensor(codes, scales, "mxfp4", shape=(1, 3))
    >>> q
    QTensor(mxfp4, shape=(1, 3), dtype=float32, nbytes=3)
    >>> q.scales.tolist(), q.dequantize().tolist()
    ([[2.0]], [[1.0, 2.0, -12.0]])
    """

    __module__ = "lowbit"  # Pickles name it.

    # The shape follows from that of the codes, so that vmap and scan can add and drop first axes.
    _parts: tuple[ArrayT, ...]
    _scheme: Scheme
    _dtype: str
    _padding: int  # How many more codes the bytes of a row have room for.
    _prepared: Any = None  # What `linear` keeps between calls.

    def __init__(
        self,
        codes: ArrayT,
        scales: ArrayT,
        scheme: Scheme | str,
        shape: Sequence[int] | None = None,
        *,
        global_scale: ArrayT | None = None,
        dtype: FormatLike = "float32",
    ) -> None:
        backend, scheme = find_backend("codes", codes), as_scheme(scheme)
        parts = [
            _as_codes(backend, codes, scheme.element),
            _as_codes(backend, scales, scheme.scale),
        ]
        self._parts = (*parts, global_scale) if global_scale is not None else tuple(parts)
        self._scheme, self._dtype, self._padding = scheme, _float_name(backend, dtype), 0
        if shape is None:
            shape = self.shape
        elif not isinstance(shape, (tuple, list)) or not all(map(_is_size, shape)):
            raise TypeError(f"shape must be a tuple of sizes or None, got {shape!r}")
        _plan.check_parts(backend, _plan.for_rank(scheme, len(shape)), self._parts, tuple(shape))
        self._padding = padding_of(scheme, shape)

    @property
    def scheme(self) -> Scheme:
        """How it was quantized."""
        return self._scheme

    @property
    def codes(self) -> ArrayT:
        """The elements' codes, packed along the last axis if they have under 8 bits."""
        return self._parts[0]

    @property
    def stored_scales(self) -> ArrayT:
        """The scales as they are kept: float32, or else the codes of the scheme's scale format."""
        return self._parts[1]

    @property
    def scales(self) -> ArrayT:
        """The blocks' scales as float32 values, without the global scale."""
        stored = self.stored_scales
        return stored if self._scheme._has_float32_scales else decode(stored, self._scheme.scale)

    @property
    def global_scale(self) -> ArrayT | None:
        """The float32 scalar that multiplies every scale, or None in a scheme without one."""
        return self._parts[2] if len(self._parts) > 2 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        shape, bits = tuple(self._parts[0].shape), self._scheme.element.bits
        if bits >= 8 or not shape:
            return shape
        return (*shape[:-1], shape[-1] * 8 // bits - self._padding)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._parts[0].ndim

    @property
    def dtype(self) -> DType:
        """The dtype that `dequantize` gives by default."""
        backend = find_backend("codes", self.codes)
        return backend.xp.result_type(backend.dtype(self._dtype))  # As an array's, not a class.

    @property
    def device(self) -> Any:
        """Where the codes lie, as the framework names it."""
        device = find_backend("codes", self.codes).device(self.codes)
        return getattr(self.codes, "device", None) if device is None else device

    @property
    def nbytes(self) -> int:
        """The memory that the codes and all the scales take."""
        widths = (self._scheme.element.bits, self._scheme.scale.bits, 32)
        total = 0
        for part, bits in zip(self._parts, widths):
            size = (bits + 7) // 8
            for length in part.shape:
                size *= length
            total += size
        return total

    def dequantize(self, dtype: FormatLike | None = None, *, out: ArrayT | None = None) -> ArrayT:
        """The values, computed in float32 and rounded to nearest in `dtype`.

        Where a code and its scales are finite, so is the value: it is clamped to the dtype's range.

        Args:
            dtype: By default that of `out`, or else the QTensor's own.
            out: An array of the values' shape to write them to, in torch or NumPy. It is returned.

        >>> import numpy as np, lowbit
        >>> lowbit.quantize(np.array([0.1, 0.4, 3.0]), "mxfp4").dequantize("float16")
        array([0. , 0.5, 3. ], dtype=float16)
        """
        backend, shape = find_backend("codes", self.codes), self.shape
        if dtype is None and out is not None and backend.owns(out):
            dtype = _checks.float_dtype(backend, "out", out)
        result = _float_name(backend, self._dtype if dtype is None else dtype)
        plan = Quantization(_plan.for_rank(self._scheme, len(shape)), result)
        _plan.check_parts(backend, plan.scheme, self._parts, shape)
        call = Call(plan, self._parts, shape=shape)
        if out is None:
            return backend._run(DEQUANTIZE, call)[0]
        _checks.out(backend, out, cast(Array, self), result)  # It reads the shape and the device.
        if _native.can_fill(backend, out, self._parts):
            backend._run(DEQUANTIZE, call, [out])
        else:
            out[...] = backend._run(DEQUANTIZE, call)[0]
        return out

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a QTensor with no axes has no len()")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[QTensor[ArrayT]]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: object) -> QTensor[ArrayT]:
        """The values at `index`, still packed. Ints and slices share the codes, as in an array.

        It takes ints, slices, ``...`` and one array or list. The last axis takes only a slice that
        starts on a block and cuts no byte. Where rows are taken out of blocks that span several,
        each gets a copy of its scales, and the result's scheme has blocks of one row.

        >>> import numpy as np, lowbit
        >>> q = lowbit.quantize(np.ones((8, 4, 64), np.float32), "mxfp4")
        >>> q[-1].shape, q[[0, 5], ::2].shape, q[..., 32:].shape
        ((4, 64), (2, 2, 64), (8, 4, 32))
        """
        return _of(_indexing.take(self._packed(), index), self._dtype)

    @staticmethod
    def concatenate(tensors: Sequence[QTensor[ArrayT]], axis: int = 0) -> QTensor[ArrayT]:
        """Joins QTensors of one scheme and dtype along `axis`. No value changes.

        Their global scales must be equal. Where blocks that span rows would not line up, or single
        scales differ, each row gets a copy of its scales, as in indexing.

        >>> import numpy as np, lowbit
        >>> q = lowbit.quantize(np.ones((3, 64), np.float32), "nvfp4")
        >>> QTensor.concatenate([q, q[:2]])
        QTensor(nvfp4, shape=(5, 64), dtype=float32, nbytes=184)
        """
        pieces, dtype = _pieces(tensors)
        return _of(_indexing.concatenate(pieces, axis), dtype)

    @staticmethod
    def stack(tensors: Sequence[QTensor[ArrayT]]) -> QTensor[ArrayT]:
        """Joins QTensors of one scheme, dtype and shape along a new first axis, as vmap would.

        >>> import numpy as np, lowbit
        >>> experts = [lowbit.quantize(np.full((3, 64), size), "nvfp4") for size in (21.0, 42.0)]
        >>> QTensor.stack(experts).global_scale.tolist()
        [0.0078125, 0.015625]
        """
        pieces, dtype = _pieces(tensors)
        return _of(_indexing.stack(pieces), dtype)

    def to(self, device: object) -> QTensor[ArrayT]:
        """The same codes and scales on `device`, given as the framework names it.

        >>> import torch, lowbit
        >>> lowbit.quantize(torch.ones(64), "mxfp4").to("meta").codes.device
        device(type='meta')
        """
        xp = find_backend("codes", self.codes).xp
        return self._with_parts([xp.asarray(part, device=device) for part in self._parts])

    def state_dict(self) -> dict[str, ArrayT]:
        """Plain arrays that hold all of it, for safetensors, `numpy.savez` and the like.

        >>> import numpy as np, lowbit
        >>> state = lowbit.quantize(np.ones((2, 5), np.float16), "nvfp4").state_dict()
        >>> list(state)
        ['codes', 'stored_scales', 'global_scale', 'header']
        >>> QTensor.from_state_dict(state)
        QTensor(nvfp4, shape=(2, 5), dtype=float16, nbytes=12)
        """
        backend = find_backend("codes", self.codes)
        xp, text = backend.xp, list(self._header().encode())
        header = xp.asarray(text, dtype=xp.uint8, device=backend.device(self.codes))
        return {**dict(zip(PART_NAMES, self._parts)), "header": header}

    @staticmethod
    def from_state_dict(state: Mapping[str, ArrayT]) -> QTensor[ArrayT]:
        """The inverse of `state_dict`. The arrays may be those of another framework by now.

        >>> import numpy as np, lowbit
        >>> q = lowbit.quantize(np.arange(4.0), "mxfp8")
        >>> QTensor.from_state_dict(q.state_dict()).dequantize()
        array([0., 1., 2., 3.])
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be what QTensor.state_dict gave, got {kind_of(state)}")
        names = [name for name in PART_NAMES if name in state]
        if names[:2] != list(PART_NAMES[:2]) or set(state) != {*names, "header"}:
            raise ValueError(
                f"state must hold {', '.join(PART_NAMES)} (if the scheme has one) and header, got "
                f"{', '.join(map(str, state)) or 'nothing'}"
            )
        header: Any = state["header"]
        backend = find_backend("header", header)
        if backend.dtype_name(header) != "uint8" or header.ndim != 1:
            raise TypeError(f"header must be a uint8 vector, got {header.dtype} {header.shape}")
        text = bytes(header.tolist() if hasattr(header, "tolist") else map(int, header))
        q: QTensor[ArrayT] = object.__new__(QTensor)
        q.__setstate__((text.decode(errors="replace"), *[state[name] for name in names]))
        scheme = _plan.for_rank(q.scheme, q.ndim)
        _plan.check_parts(find_backend("codes", q.codes), scheme, q._parts, q.shape)
        return q

    def __repr__(self) -> str:
        if not all(hasattr(part, "shape") for part in self._parts):  # As tree functions make them.
            return f"QTensor({self._scheme}, {', '.join(map(repr, self._parts))})"
        shape, nbytes = self.shape, self.nbytes
        return f"QTensor({self._scheme}, shape={shape}, dtype={self._dtype}, nbytes={nbytes})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a QTensor is not an array: call its dequantize() for the values")

    def _refuse_write(self, _: object) -> NoReturn:
        raise AttributeError("a QTensor is read-only: quantize the new values, and use the result")

    # Code that takes it for a parameter sets one of these, and the values would be lost.
    data = value = raw_value = property(fset=_refuse_write)

    def __getstate__(self) -> tuple[Any, ...]:
        # torch can't unpickle uint16.
        return self._header(), *(_viewed(part, "uint16", "int16") for part in self._parts)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        header, *parts = state
        if hasattr(parts[0], "dtype"):
            find_backend("codes", parts[0])  # Loading it registers the class with the framework.
        self._scheme, self._dtype, self._padding = parse_header(header)
        self._parts = tuple(_viewed(part, "int16", "uint16") for part in parts)

    def _with_parts(self, parts: Sequence[Any]) -> QTensor[Any]:
        """Of the same scheme, dtype and shape. The parts are not checked."""
        return assemble(parts, self._scheme, self._dtype, self._padding)

    def _in_dtype(self, dtype: str) -> QTensor[ArrayT]:
        """The same parts, in a model that is converted to `dtype`."""
        return assemble(self._parts, self._scheme, dtype, self._padding)

    def _packed(self) -> Packed:
        # torch can neither gather nor join uint16 everywhere.
        parts = [_viewed(part, "uint16", "int16") for part in self._parts]
        return Packed(parts, self._scheme, self.shape)

    def _header(self) -> str:
        """All but the arrays. Saved files hold this text."""
        return f"{_VERSION} {self._scheme._spec} {self._dtype} {self._padding}"


__test__ = {"QTensor": QTensor}  # doctest passes over a class that names another module.


def assemble(parts: Sequence[ArrayT], scheme: Scheme, dtype: str, padding: int) -> QTensor[ArrayT]:
    """A QTensor of parts that need no check or, in a pytree, may be anything."""
    q: QTensor[ArrayT] = object.__new__(QTensor)
    q._parts, q._scheme, q._dtype, q._padding = tuple(parts), scheme, dtype, padding
    return q


def _of(packed: Packed, dtype: str) -> QTensor[Any]:
    parts = [_viewed(part, "int16", "uint16") for part in packed.parts]
    return assemble(parts, packed.scheme, dtype, padding_of(packed.scheme, packed.shape))


def _pieces(tensors: Sequence[Any]) -> tuple[list[Packed], str]:
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise TypeError(f"tensors must be a list of one or more QTensors, got {tensors!r:.80}")
    tensors = [getattr(q, "qtensor", q) for q in tensors]  # A torch layer's weight has one.
    for q in tensors:
        if not isinstance(q, QTensor):
            raise TypeError(f"tensors must hold QTensors, got {kind_of(q)}: quantize it first")
    kinds = {f"{q._dtype} in {find_backend('codes', q.codes).name}" for q in tensors}
    if len(kinds) > 1:
        raise TypeError(f"tensors must have one dtype and framework, got {sorted(kinds)}")
    return [q._packed() for q in tensors], tensors[0]._dtype


def parse_header(header: str) -> tuple[Scheme, str, int]:
    """The scheme, the dtype and the padding."""
    fields = header.split(" ")
    if len(fields) == 4 and fields[0] == _VERSION and fields[2] in FLOAT_DTYPES:
        scheme = from_spec(fields[1])
        if fields[3] in [str(count) for count in range(7 // scheme.element.bits + 1)]:
            return scheme, fields[2], int(fields[3])
    raise ValueError(
        f"the header {header!r} is not that of a {_VERSION}: the file is damaged, or needs a newer "
        "lowbit"
    )


def _viewed(part: ArrayT, source: str, result: str) -> ArrayT:
    if str(getattr(part, "dtype", "")).rpartition(".")[2] != source:
        return part
    backend = find_backend("codes", part)
    return backend.bitcast(part, backend.dtype(result))


def padding_of(scheme: Scheme, shape: Sequence[int]) -> int:
    bits = scheme.element.bits
    if bits >= 8:
        return 0
    spare = _plan.codes_shape(scheme, shape)[-1] * 8 // bits - shape[-1]
    # A plain int, even where the shape is symbolic.
    for count in range(7):
        if count == spare:
            return count
    return 7


def _is_size(size: int) -> bool:
    return (is_int(size) or kind_of(size) == "torch.SymInt") and size >= 0


def _as_codes(backend: Backend, array: ArrayT, fmt: Format) -> ArrayT:
    """The bits of an array in the framework's own dtype for `fmt`; any other array as it is."""
    own_dtype = _DTYPE_NAMES.get(fmt._spec) if fmt.bits in (8, 16) else None
    if backend.owns(array) and backend.dtype_name(array) == own_dtype:
        return backend.bitcast(array, backend.dtype(f"uint{fmt.bits}"))
    return array


def _float_name(backend: Backend, dtype: FormatLike) -> str:
    name = result_dtype(backend, dtype)
    if name not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {name}")
    return name
