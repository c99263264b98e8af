"""Turns each `Op` into operators under `torch.ops.lowbit`, and finds the way for each call.

``lowbit.round_to(x, "e4m3")`` reaches `run`. If `x` is a plain CPU tensor and nothing is looking,
it goes straight to `_kernels.execute`, since the dispatcher costs more than a small array does. If
`x` is being compiled or transformed, the call is spelled as ``torch.ops.lowbit._convert(x,
"round_to e4m3...", None, [])``. torch takes that through the `_Operator` methods that apply
(`batched`, `differentiated`, `fake`), and at last to `compute`, which ends in the same `execute`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, Generic

import torch
from torch import Tensor

from lowbit import _chunks, _native
from lowbit._op import Call, Op, Plan
from lowbit._stream import Stream
from lowbit.backend import Backend
from lowbit.rounding import _checks
from lowbit.torch_backend import _distributed, _gradients, _internals, _kernels, _keys, _state
from lowbit.torch_backend._signatures import (
    LIBRARY,
    NOT_IN_CUDA_GRAPHS,
    TAGS,
    Signature,
    signatures,
)
from lowbit.torch_backend._stable_kernels import for_compiled_code

_OPERATORS: dict[str, list[_Operator[Any]]] = {}
_SHORTCUTS: dict[str, Callable[..., object]] = {"_stable_kernel": for_compiled_code}
"""Each takes the arguments of an ordinary call straight to the core, and gives None for others."""


def register(backend: Backend, op: Op[Plan]) -> None:
    _OPERATORS[op.name] = [_Operator(backend, op, signature) for signature in signatures(op)]


def reader_of(name: str) -> Callable[[Sequence[object]], tuple[Op[Any], Call[Any]]] | None:
    """What reads the arguments of the operator that has this name under `torch.ops.lowbit`."""
    for operators in _OPERATORS.values():
        for each in operators:
            if name in (each.signature.name, f"{each.signature.name}_out"):
                op, read = each.op, each.signature.read
                count = None if name == each.signature.name else -1
                return lambda arguments: (op, read(*arguments[:count]))
    return None


def run(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Any] | None = None
) -> Sequence[Any]:
    arrays: Sequence[Tensor] = call.arrays  # type: ignore[assignment]
    if op.seen_by == "none":
        path = _kernels.execute if all(map(_state.is_plain, arrays)) else _chunks.run
        return path(backend, op, call, out)
    is_seen = _state.is_observed() if op.seen_by == "all" else _internals.dispatch_mode_count()
    if not is_seen and (call.stream is None or type(call.stream.origin) is tuple):
        if out is None and all(map(_kernels.is_ready, arrays)):
            call.eager = True
            return _kernels.execute(backend, op, call)
        if all(map(_is_in_memory, arrays)) and (out is None or _is_ordinary(out[0])):
            return _without_operator(backend, op, call, out)

    _check_use(op, call, arrays, out)
    if any([_state.is_dtensor(x) for x in (*arrays, *(out or ()))]):  # noqa: C419
        return _distributed.run(backend, op, call, out)
    has_core = _native.enabled and all([x.is_cpu for x in arrays])  # noqa: C419
    if op.fuses and op.can_trace(call.plan) and not has_core:
        return op.portable(backend, call)
    if op.seen_by == "all" and not op.differentiable:
        arrays = [x.detach() for x in arrays]
    stream = call.stream
    if stream is not None:
        stream = Stream(_keys.as_tensor(stream.origin, arrays[0]), stream.strides)
    call = Call(call.plan, arrays, stream, call.examples, call.shape)
    if out is None:
        return _operator_for(op, call).call(call)
    if _state.is_transformed() or not op.elementwise:  # Every transform has a rule for this write.
        return [out[0].copy_(_operator_for(op, call).call(call)[0])]
    _operator_for(op, call).call_into(call, out[0])
    return out


def _without_operator(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Tensor] | None
) -> Sequence[Tensor]:
    """For plain CPU tensors, where nothing but autograd is looking."""
    arrays: Sequence[Tensor] = call.arrays  # type: ignore[assignment]
    for x in arrays:
        _kernels.check_storage("the input", x)
    call.eager = True
    if _minds_gradients(op, call) and any(map(_kernels.wants_gradient, arrays)):
        _check_gradients(op, call, arrays, out)
        return [
            _gradients.at_once(lambda: _kernels.execute(backend, op, call)[0], backend, op, call)
        ]
    if out is not None:
        _kernels.check_writable(out[0])
        torch.autograd.graph.increment_version(out)
    return _kernels.execute(backend, op, call, out)


def _minds_gradients(op: Op[Plan], call: Call[Plan]) -> bool:
    return op.has_gradient(call.plan) or bool(op.gradient_error)


def _is_in_memory(x: Tensor) -> bool:
    return _state.is_plain(x) and x.is_cpu


def _is_ordinary(out: Tensor) -> bool:
    return _state.is_plain(out) and not (out.requires_grad or out.is_inference())


def _check_use(
    op: Op[Plan], call: Call[Plan], arrays: Sequence[Tensor], out: Sequence[Tensor] | None
) -> None:
    for name, tensors in (("the input", arrays), ("out", out or ())):
        for x in tensors:
            # torch.compile takes no sparse tensor, and can't read a layout in a backward function.
            if x.is_nested or not (torch.compiler.is_compiling() or x.layout == torch.strided):
                kind = "nested" if x.is_nested else x.layout
                raise TypeError(
                    f"{name} must be a dense tensor, got a {kind} one: convert it first"
                )
    if torch.is_grad_enabled():
        _check_gradients(op, call, arrays, out)


def _check_gradients(
    op: Op[Plan], call: Call[Plan], arrays: Sequence[Tensor], out: Sequence[Tensor] | None
) -> None:
    wanted = [at for at, x in enumerate(arrays) if x.requires_grad and _minds_gradients(op, call)]
    if op.gradient_error and any([at not in op.variables(call) for at in wanted]):  # noqa: C419
        raise ValueError(op.gradient_error)
    if out is not None and (wanted or out[0].requires_grad):
        raise ValueError(
            "out does not support gradients, but it or the input requires them: leave out= away, "
            "or call under torch.no_grad()"
        )


def _operator_for(op: Op[Plan], call: Call[Plan]) -> _Operator[Plan]:
    operators = _OPERATORS[op.name]
    holds = operators[0].signature.holds
    return operators[0 if holds is None or holds(call) else 1]


class _Operator(Generic[Plan]):
    """An `Op` under one signature: a pure operator and, if it is elementwise, one that writes."""

    def __init__(self, backend: Backend, op: Op[Plan], signature: Signature) -> None:
        self.backend, self.op, self.signature = backend, op, signature
        name, arguments, returns = signature[:3]
        self.shortcut = _SHORTCUTS.get(name)
        self.pure = _define(op, name, f"({arguments}) -> {returns}", self.compute, self.fake)
        if op.seen_by == "all":
            torch.library.register_vmap(self.pure, self.batched, lib=LIBRARY)
        if op.differentiable:
            LIBRARY.impl(name, self.differentiated, "Autograd", with_keyset=True)
        if op.elementwise:
            schema = f"({arguments}, Tensor(a!) out) -> ()"
            self.writing = _define(op, f"{name}_out", schema, self.compute_into, self.fake_into)
            LIBRARY.impl(f"{name}_out", self.count_write, "ADInplaceOrView", with_keyset=True)

    def call(self, call: Call[Plan]) -> list[Tensor]:
        return self._as_list(self.pure(*self.signature.write(call)))

    def call_into(self, call: Call[Plan], out: Tensor) -> None:
        self.writing(*self.signature.write(call), out)

    def compute(self, *arguments: object) -> Any:
        if self.shortcut is not None and (found := self.shortcut(*arguments)) is not None:
            return found
        return self._returned(_kernels.execute(self.backend, self.op, self._real(arguments)))

    def fake(self, *arguments: object) -> Any:
        call = self._checked(arguments)
        return self._returned(_kernels.empty_results(self.backend, self.op, call))

    def compute_into(self, *arguments: Any) -> None:
        self.fake_into(*arguments)
        _kernels.check_writable(arguments[-1])
        _kernels.execute(self.backend, self.op, self._real(arguments[:-1]), arguments[-1:])

    def fake_into(self, *arguments: Any) -> None:
        call = self._checked(arguments[:-1])
        ((_, dtype),) = self.op.results(self.backend, call)
        _checks.out(self.backend, arguments[-1], call.arrays[0], dtype)

    def count_write(self, keys: torch.DispatchKeySet, *arguments: Any) -> None:
        """Lets autograd notice that a tensor which it had saved is overwritten."""
        out = arguments[-1]
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                "out was made in inference mode, and can be written only there: clone it"
            )
        with _internals.below_write_count():
            self.writing.redispatch(keys & _internals.after_write_count_keys, *arguments)
        torch.autograd.graph.increment_version(out)

    def differentiated(self, keys: torch.DispatchKeySet, *arguments: object) -> Any:
        def below() -> Any:
            with _internals.below_autograd():
                return self.pure.redispatch(keys & _internals.after_autograd_keys, *arguments)

        call = self.signature.read(*arguments)
        variables: list[Any] = [call.arrays[at] for at in self.op.variables(call)]
        if not variables or not (
            any(map(_kernels.wants_gradient, variables)) or _state.is_transformed()
        ):
            return below()
        y = _gradients.in_operator(lambda: self._as_list(below())[0], self.backend, self.op, call)
        return self._returned([y])

    def batched(self, info: Any, dims: Sequence[Any], *arguments: object) -> tuple[Any, Any]:
        def examples_first(x: object, dim: Any) -> object:
            if isinstance(x, list):
                return list(map(examples_first, x, dim))
            if not isinstance(x, Tensor):
                return x
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        call = self.signature.read(*map(examples_first, arguments, dims))
        if self.op.maps_first and not call.examples and set(dims[0][1:]) == {None}:
            call.arrays = [call.arrays[0], *self.signature.read(*arguments).arrays[1:]]
        else:
            call.examples += 1
        call.shape = (info.batch_size, *call.shape)
        results = _operator_for(self.op, call).call(call)
        return self._returned(results), self._returned([0] * len(results))

    def _checked(self, arguments: Sequence[object]) -> Call[Plan]:
        """Checks all that the kernels trust, as anyone can call an operator."""
        call = self.signature.read(*arguments)
        arrays: Sequence[Tensor] = call.arrays  # type: ignore[assignment]
        devices = {x.device for x in arrays}
        if len(devices) != 1:
            raise ValueError(f"the tensors must be on one device, got {devices}: move them")
        if not 0 <= call.examples <= arrays[0].ndim:
            raise ValueError(f"examples must count axes of {arrays[0].shape}, got {call.examples}")
        self.op.check(self.backend, call)
        if (call.stream is not None) != self.op.reads_stream(call.plan):
            raise ValueError(f"stream must be given exactly when {call.plan} is stochastic")
        if call.stream is not None:
            _check_stream(call.stream, arrays[0], call.examples)
        return call

    def _real(self, arguments: Sequence[object]) -> Call[Plan]:
        call = self._checked(arguments)
        for x in call.arrays:
            _kernels.check_storage("the input", x)  # type: ignore[arg-type]
        if call.stream is not None:
            first: Tensor = call.arrays[0]  # type: ignore[assignment]
            if call.stream.origin.is_cpu and _keys.is_captured(first):  # As from a saved program.
                raise RuntimeError(_keys.ON_THE_HOST)
            call.stream = _keys.for_kernels(call.stream, first.shape[: call.examples])
        return call

    def _as_list(self, returned: Any) -> list[Tensor]:
        return [returned] if self.signature.returns == "Tensor" else list(returned)

    def _returned(self, results: Sequence[object]) -> Any:
        if self.signature.returns == "Tensor":
            return results[0]
        return list(results) if self.signature.returns == "Tensor[]" else tuple(results)


def _define(op: Op[Plan], name: str, schema: str, compute: Any, fake: Any) -> Any:
    LIBRARY.define(name + schema, tags=TAGS + NOT_IN_CUDA_GRAPHS * op.waits)
    LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lowbit::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.lowbit, name).default


def _check_stream(stream: Stream, x: Tensor, examples: int) -> None:
    origin, counts = stream.origin, stream.origin.shape[:-1]
    if origin.dtype != torch.int64 or origin.shape[-1:] != (2,):
        raise ValueError(f"stream must hold int64 pairs, got {origin.dtype} {tuple(origin.shape)}")
    if len(counts) != examples or any(n != 1 and n != size for n, size in zip(counts, x.shape)):
        raise ValueError(
            f"stream must be a (key, offset) for each of {tuple(x.shape[:examples])} examples, got "
            f"shape {tuple(origin.shape)}"
        )
    if len(stream.strides) not in (0, x.ndim - examples):
        raise ValueError(f"index_strides must fit {tuple(x.shape)}, got {stream.strides}")
    if not origin.is_cpu and origin.device != x.device:
        raise ValueError(f"key and offset must be on the CPU or {x.device}, got {origin.device}")
