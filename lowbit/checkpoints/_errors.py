"""What can be wrong with a checkpoint, and the wording that messages share."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence

from lowbit.overflow._text import counted, printable

_LONGEST = 2000

brief = reprlib.repr  # A value from a file, in a few characters however large or deep it is.


class CheckpointError(ValueError):
    """A checkpoint can't be read, or can't be written as asked. The message is one printable line.

    >>> from lowbit.checkpoints import Checkpoint
    >>> try:
    ...     Checkpoint("missing.safetensors")
    ... except CheckpointError as error:
    ...     print(error)
    missing.safetensors: there is no such file or folder
    """

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class DoesNotFitError(CheckpointError):
    """A conversion was refused, because it would have made finite values inf or NaN.

    Attributes:
        tensors: The names of all the tensors at fault. The message may have only the first ones.

    >>> import numpy as np, safetensors.numpy, lowbit.checkpoints
    >>> folder = getfixture("tmp_path")
    >>> safetensors.numpy.save_file({"w": np.float32([1e5])}, folder / "a.safetensors")
    >>> try:
    ...     lowbit.checkpoints.convert(folder / "a.safetensors", folder / "out", "fp16")
    ... except DoesNotFitError as error:
    ...     print(error.tensors)
    ('w',)
    """

    def __init__(self, message: str, tensors: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.tensors = tuple(tensors)


class CheckpointWarning(UserWarning):
    """A conversion goes ahead, and there is something to know of its result.

    To stop instead, with nothing written:

    >>> import warnings
    >>> warnings.simplefilter("error", CheckpointWarning)
    """


def one_line(message: str) -> str:
    if len(message) > _LONGEST:  # A file can make a name as long as it likes.
        message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
    return printable(message)


def some(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def tensors_named(names: Sequence[str], most: int = 3) -> str:
    return f"{counted(len(names), 'tensor')}: {some(names, most)}"


def size_text(nbytes: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return counted(nbytes, "byte")
