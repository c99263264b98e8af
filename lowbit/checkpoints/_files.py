"""Opens files and parses JSON that may hold anything, in bounded time and memory."""

from __future__ import annotations

import io
import json
import os
import stat
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lowbit.checkpoints._errors import CheckpointError, size_text

JsonObject = dict[str, object]

MOST_JSON_BYTES = 100_000_000  # safetensors' own limit on a header.
MOST_JSON_VALUES = 12_000_000  # A million tensors. Parsed, each value takes up to 100 bytes.
_BEFORE_A_VALUE = b",:[{"


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise CheckpointError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        is_broken = os.path.islink(path) and not os.path.exists(path)
        reason = "it is a broken link" if is_broken else error.strerror
        raise CheckpointError(f"{path} can't be read: {reason}") from error


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Names what a failed download leaves in place of a file."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is only a Git LFS pointer: run `git lfs pull` to fetch it")
    if start.startswith((b"<!doctype", b"<html")):
        raise CheckpointError(f"{path} is a web page: download the file itself")


def read_json(path: Path, *, unique: bool = False) -> JsonObject:
    """The object in a file of UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MOST_JSON_BYTES:
            raise CheckpointError(f"{path} has {size_text(size)}, too much for a model's JSON")
        data = file.read()
    refuse_placeholder(path, data[:64])
    return parse_json(data, str(path), unique=unique)


def parse_json(
    data: bytes, what: str, *, unique: bool = False, encoding: str | None = None
) -> JsonObject:
    def without_repeats(pairs: list[tuple[str, object]]) -> JsonObject:
        result = dict(pairs)
        if len(result) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise CheckpointError(f"{what} names {key} twice")
        return result

    try:
        text = data.decode(encoding or json.detect_encoding(data))
        check_limits(text, what)
        value = json.loads(text, object_pairs_hook=without_repeats if unique else None)
    except CheckpointError:
        raise
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{what} is not UTF-8 text, at byte {error.start}") from None
    except RecursionError:
        raise CheckpointError(f"{what} is nested too deeply") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 16, 0) : error.pos + 16].strip()
        problem = f"{error}, near {near!r}" if error.doc.strip() else "it is empty"
        raise CheckpointError(f"{what} is not valid JSON: {problem}") from None
    except ValueError:
        raise CheckpointError(f"{what} has a number of thousands of digits") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object, and has a {type(value).__name__}")
    return value


def check_limits(text: str, what: str) -> None:
    """Whatever passes can be parsed in bounded memory. Nothing else is read, or written."""
    data = text.encode()
    if len(data) > MOST_JSON_BYTES:
        raise CheckpointError(
            f"{what} has {size_text(len(data))}, and the limit is {size_text(MOST_JSON_BYTES)}"
        )
    if sum(map(data.count, _BEFORE_A_VALUE)) <= MOST_JSON_VALUES:
        return
    unescaped = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = unescaped[~np.logical_xor.accumulate(unescaped == ord('"'))].tobytes()
    if sum(map(outside_strings.count, _BEFORE_A_VALUE)) > MOST_JSON_VALUES:
        raise CheckpointError(f"{what} has more JSON values than the limit of {MOST_JSON_VALUES:,}")


def are_text(values: Iterable[object]) -> bool:
    """Whether all are strings that UTF-8 can hold: JSON can spell half a surrogate pair."""
    return all(isinstance(x, str) and x.encode(errors="replace").decode() == x for x in values)


def are_sizes(value: object, lengths: Container[int]) -> bool:
    if not isinstance(value, list) or len(value) not in lengths:
        return False
    return all(type(size) is int and 0 <= size < 2**62 for size in value)
