from collections.abc import Callable, Sequence
from typing import Any

def supported_instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def xla_handlers() -> dict[str, object]: ...
def repack(
    packing: bool, bits: int, rows: int, count: int, source: int, out: int, threads: Threads, /
) -> None: ...
def rotate(fields: Sequence[int], x: int, signs: int, out: int, threads: Threads, /) -> None: ...

class Threads:
    @staticmethod
    def new(count: int, /) -> Threads: ...
    @staticmethod
    def of_torch(address: int, /) -> Threads: ...

class Conversion:
    def __init__(self, fields: Sequence[int], /) -> None: ...
    def run(
        self,
        shape: tuple[int, ...],
        source: int,
        source_strides: tuple[int, ...],
        out: int,
        out_strides: tuple[int, ...],
        strides_in_bytes: bool,
        out_is_new: bool,
        streams: int,
        examples: tuple[int, ...],
        index_strides: tuple[int, ...],
        threads: Threads,
        /,
    ) -> None: ...
    def of_arrays(
        self,
        size: Callable[[Any], int],
        address: Callable[[Any], int],
        empty_like: Callable[[Any], Any],
        threads: Callable[[], Threads],
        /,
    ) -> Callable[[Any, int, int], Any]: ...
    def run_contiguous(
        self,
        elements: int,
        source: int,
        out: int,
        out_is_new: bool,
        key: int,
        offset: int,
        threads: Threads,
        /,
    ) -> None: ...

class Quantization:
    def __init__(self, fields: Sequence[int], /) -> None: ...
    def quantize(
        self,
        grid: tuple[int, ...],
        source: int,
        transposed: bool,
        streams: int,
        run: int,
        distance: int,
        largest: int,
        parts: Sequence[int],
        threads: Threads,
        /,
    ) -> None: ...
    def peak(self, grid: tuple[int, ...], source: int, threads: Threads, /) -> int: ...
    def dequantize(
        self, grid: tuple[int, ...], parts: Sequence[int], out: int, threads: Threads, /
    ) -> None: ...

class PackedWeight:
    def __init__(
        self, plan: Quantization, grid: tuple[int, ...], parts: Sequence[int], /
    ) -> None: ...
    def multiply(
        self,
        transposed: bool,
        elements: int,
        x: int,
        dtype: int,
        bias: int,
        bias_dtype: int,
        out: int,
        threads: Threads,
        /,
    ) -> None: ...

def adam_steps(
    rule: Sequence[float],
    key: int,
    to_float16: Conversion,
    tasks: bytes,
    gradients: Sequence[int],
    threads: Threads,
    /,
) -> None: ...

sgd_steps = adam_steps

def count_steps(counters: Sequence[int], /) -> None: ...

class StableKernel:
    def __init__(self, operation: int, wide: bool, sizes: tuple[int, ...], /) -> None: ...
    def run(self, *addresses_and_then_threads: int | Threads) -> bool: ...

class Survey:
    def __init__(self, question: Sequence[int], /) -> None: ...
    def run(
        self,
        source: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        strides_in_bytes: bool,
        threads: Threads,
        /,
    ) -> list[int]: ...
