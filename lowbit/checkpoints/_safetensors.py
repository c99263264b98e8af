"""The safetensors format, a piece at a time.

A file is 8 bytes that give the length of a JSON header, then that header, such as
{"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}, and then the tensors' bytes.

The safetensors package can't give NumPy FP8 or FP4 tensors, maps whole files into memory, and
writes a file only from tensors that are all in memory. The tests hold this module to its verdicts.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lowbit.checkpoints import _files
from lowbit.checkpoints._errors import CheckpointError, brief, size_text
from lowbit.formats import _BY_DTYPE, Format

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
_CODES = {name: code for code, name in DTYPES.items()}
_RANKS = range(33)
_FLUSH_BYTES = 2**25
_OTHER_FORMATS = (
    ((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle or a zip"),
    ((b"GGUF",), "a GGUF file"),
    ((b"\x89HDF",), "an HDF5 file"),
    ((b"\x93NUMPY",), "a NumPy file"),
)


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # It can take a second, which help texts and errors need not wait for.

    return np.dtype(getattr(ml_dtypes, name, name))


@functools.cache
def bits_of(dtype: str) -> int:
    return _BY_DTYPE[dtype].bits if dtype in _BY_DTYPE else 8 * np.dtype(dtype).itemsize


@dataclass
class Entry:
    """What a header says of a tensor. The shape counts elements, of under 8 bits too."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * bits_of(self.dtype) // 8

    @property
    def fmt(self) -> Format | None:
        """The format of its elements, if they are floats."""
        return _BY_DTYPE.get(self.dtype)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, {list(self.shape)})"


@dataclass
class Stored(Entry):
    """A tensor in a file. `stamp` tells whether the file is still the one whose header was read."""

    path: Path
    start: int
    stamp: tuple[int, ...]

    def read_bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        data = np.empty(min(stop, self.nbytes) - start, np.uint8)
        with _files.reading(self.path) as file:
            file.seek(self.start + start)
            if file.readinto(data.data) != data.size or _stamp(file) != self.stamp:
                raise CheckpointError(f"{self.path} changed while it was being read")
        return data

    def read(self) -> NDArray[Any]:
        return self.read_bytes(0, self.nbytes).view(numpy_dtype(self.dtype)).reshape(self.shape)


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def read_header(path: Path) -> tuple[list[Stored], dict[str, str]]:
    """The tensors in the order of their bytes, which they must cover exactly, and the metadata."""
    with _files.reading(path) as file:
        stamp = _stamp(file)
        length = _header_length(path, file.read(64), stamp[0])
        file.seek(8)
        data = file.read(length)
    header = _files.parse_json(data, f"the header of {path}", unique=True, encoding="utf-8")
    metadata = header.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not _files.are_text([*metadata, *metadata.values()]):
        raise CheckpointError(f"{path}: __metadata__ must map text to text, got {brief(metadata)}")
    tensors = [_stored(path, name, entry, 8 + length, stamp) for name, entry in header.items()]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.nbytes))
    _check_coverage(path, tensors, 8 + length, stamp[0])
    return tensors, metadata


def _header_length(path: Path, start: bytes, size: int) -> int:
    length = int.from_bytes(start[:8], "little")
    if size >= 8 and length <= min(size - 8, _files.MOST_JSON_BYTES):
        return length
    _files.refuse_placeholder(path, start)
    if size < 8 or (length <= _files.MOST_JSON_BYTES and start[8:9] in b"{"):
        where = "it is empty" if size == 0 else f"it ends in its header, after {size_text(size)}"
        raise CheckpointError(f"{path} is cut short ({where}): download or copy it again")
    if length <= size - 8 and start[8:9] == b"{":
        raise CheckpointError(
            f"{path} claims a header of {length:,} bytes, and safetensors' limit is "
            f"{size_text(_files.MOST_JSON_BYTES)}"
        )
    for magics, kind in _OTHER_FORMATS:
        if start.startswith(magics):
            raise CheckpointError(
                f"{path} is {kind}, which lowbit never opens: save the model as safetensors"
            )
    raise CheckpointError(
        f"{path} is not a safetensors file: it has {size_text(size)}, and claims a header of "
        f"{length:,} bytes"
    )


def _stored(path: Path, name: str, entry: object, base: int, stamp: tuple[int, ...]) -> Stored:
    def bad(problem: str) -> CheckpointError:
        return CheckpointError(f"{path}: the tensor {name} {problem}")

    if not _files.are_text([name]):
        raise bad("has a name that is not Unicode text")
    if not isinstance(entry, dict):
        raise bad(f"must have a dtype, a shape and data_offsets, got {brief(entry)}")
    fields: list[Any] = [entry.get(key) for key in ("dtype", "shape", "data_offsets")]
    code, shape, offsets = fields
    if not isinstance(code, str) or code not in DTYPES:
        raise bad(f"has the unknown dtype {brief(code)}")
    # NumPy refuses a shape this large even when it is empty.
    if not _files.are_sizes(shape, _RANKS) or math.prod(filter(None, shape)) >= 2**56:
        raise bad(f"has the impossible shape {brief(shape)}")
    if not _files.are_sizes(offsets, [2]) or offsets[0] > offsets[1]:
        raise bad(f"has the impossible data_offsets {brief(offsets)}")
    nbytes = offsets[1] - offsets[0]
    if math.prod(shape) * bits_of(DTYPES[code]) != 8 * nbytes:
        raise bad(f"has {nbytes:,} bytes, which is not the size of {code} in the shape {shape}")
    return Stored(name, DTYPES[code], tuple(shape), path, base + offsets[0], stamp)


def _check_coverage(path: Path, tensors: Sequence[Stored], end: int, size: int) -> None:
    for before, tensor in zip([*tensors[:1], *tensors], tensors):
        if tensor.start < end:
            raise CheckpointError(f"{path}: the tensors {before.name} and {tensor.name} overlap")
        if tensor.start > end:
            raise CheckpointError(f"{path}: its offsets leave a gap before {tensor.name}")
        end += tensor.nbytes
    if end > size:
        raise CheckpointError(
            f"{path} is cut short (it has {size:,} of {end:,} bytes): download or copy it again"
        )
    if end < size:
        raise CheckpointError(f"{path} has {size_text(size - end)} too many after its last tensor")


def new_header(entries: Sequence[Entry], metadata: Mapping[str, str]) -> tuple[str, dict[str, int]]:
    """Its text, and how far after it each tensor starts."""
    header: _files.JsonObject = {"__metadata__": dict(metadata)} if metadata else {}
    starts, end = {}, 0
    for entry in sorted(entries, key=lambda entry: -bits_of(entry.dtype)):  # So that all align.
        starts[entry.name], end = end, end + entry.nbytes
        header[entry.name] = {
            "dtype": _CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [starts[entry.name], end],
        }
    return json.dumps(header, ensure_ascii=False, separators=(",", ":")), starts


class Writer:
    """Writes a header, and then takes each tensor's bytes in pieces, the tensors in any order."""

    def __init__(
        self, file: BinaryIO, entries: Sequence[Entry], metadata: Mapping[str, str]
    ) -> None:
        header, starts = new_header(entries, metadata)
        text = header.encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._file, self._unflushed = file, 0
        self._places = {name: 8 + len(text) + start for name, start in starts.items()}

    def append(self, name: str, piece: NDArray[Any]) -> None:
        self._file.seek(self._places[name])
        self._places[name] += self._file.write(piece.reshape(-1).view(np.uint8).data)
        self._unflushed += piece.nbytes
        if self._unflushed > _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # The disk then works while the processor does, and the cache keeps the source.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._unflushed = 0
