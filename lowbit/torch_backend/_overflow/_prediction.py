"""`fits=`: runs each operation twice, as given and on the shadows, and judges the second.

For a float32 `x` of 300, ``x * x`` gives 90000 to the program. Then `x` is converted, since the run
did not make it, and the product of its float16 shadow is inf. The judge sees only that, exactly as
in a real float16 run. Python sees only wide values, so its branches are the wide run's.

Once an inf is known to do harm, what it has spoilt takes the wide values again, as if that step had
been kept in float32. So one run finds the later origins too.
"""

from __future__ import annotations

import math
import weakref
from typing import Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lowbit.formats import Format
from lowbit.overflow._watching.families import F
from lowbit.overflow._watching.ledger import NOWHERE, Doubt, Ledger
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, MissingInternal, Operator
from lowbit.torch_backend._overflow import _limits, _places, _precision
from lowbit.torch_backend._overflow._casts import Casts
from lowbit.torch_backend._overflow._measure import measure, storage_of, unobserved, whole
from lowbit.torch_backend._overflow._narrow import CONVERTIBLE, Narrow, is_float, random_state
from lowbit.torch_backend._overflow._places import Backward
from lowbit.torch_backend._overflow._schemas import CAST, Invocation, Traits, flat, mapped
from lowbit.torch_backend._overflow._shadows import Shadows, can_shadow, laid_out_as, stretch_of
from lowbit.torch_backend._overflow._sums import Sums
from lowbit.torch_backend._overflow._watcher import Watcher

_FRESH = ("empty", "new_empty", "lift_fresh")
_FILLING = (F.MOVE, F.SELECT, F.OTHER)


class Predictor(Watcher):
    def __init__(self, ledger: Ledger, model: nn.Module | None, fmt: Format) -> None:
        self._narrow = Narrow(fmt)
        super().__init__(ledger, model, self._narrow)
        self._shadows = Shadows(self._narrow.dtype)
        self._casts = Casts(self._narrow, self._shadows, self.places, ledger)
        self.calls = [self._casts]
        self._truths: list[object] = []  # The wide results of the operation in hand.
        self._saw_narrow = False
        self._unfilled = weakref.WeakSet[torch.UntypedStorage]()
        self._wide_codes = weakref.WeakSet[torch.UntypedStorage]()
        self._sums = Sums()
        self._read_before = weakref.WeakSet[torch.UntypedStorage]()

    def _compute(self, call: Invocation) -> object:
        with _internals.no_torch_function():
            written = call.written() if call.traits.writes else []
            if call.traits.acts or not all(map(can_shadow, written)):
                self.places.note_new_nodes()
                return self._run(call)
            wide = self._is_wide(call.node)
            twin, dtypes = self._twin(call, written, wide)
            if twin is None:  # The converted model would do just this.
                self.places.note_new_nodes(not any(map(self._is_narrow, call.operands)))
                self._truths = []
                returned = super()._compute(call)
                self._keep(call, call, returned, returned)
            else:
                returned = self._compute_both(call, twin, dtypes, wide)
            if call.traits.own is not None:
                self._after_own(call, returned)
            return returned

    def _run(self, call: Invocation) -> object:
        if call.name == "add" and isinstance(call.node, Node):
            return self._sums.add(call, call.node)
        return super()._run(call)

    def _after_own(self, call: Invocation, returned: object) -> None:
        """A QTensor gives back the dtype that it was made from, which no tensor of it shows. One
        that is older than the run is converted with the model."""
        source, result = call.operands[0], next(call.results(returned), None)
        if not isinstance(result, Tensor) or not can_shadow(result):
            return
        if call.name == "quantize" and not self._is_narrow(source):
            self._wide_codes.add(result.untyped_storage())
        elif call.name == "dequantize" and result is returned:
            stays = storage_of(source) in self._wide_codes or _precision.inside_kept_module()
            meaning = self._casts.of_dequantized(result.dtype, not stays)
            if meaning.narrow:
                self._saw_narrow = True
                given = self.judged_as(result)
                values = self._cast(given, self._narrow.dtype, call.node, meaning.doubt)
                self._shadows.put(
                    result, None if values is result else values
                ).doubt = meaning.doubt

    def _compute_both(
        self, call: Invocation, twin: Invocation, dtypes: dict[int, torch.dtype], wide: bool
    ) -> object:
        given = (*call.args, *call.kwargs.values())
        draws = call.traits.draws or call.traits.opaque
        rewind = random_state(*given) if draws else None
        rounding = self._prepare(twin)
        returned = self._run(call)
        resume = random_state(*given) if draws else None
        try:
            codes = call.traits.own is not None and not is_float(next(call.results(returned)))
            codes |= call.traits.own is not None and call.name == "dequantize"
            shadowed = self._run_twin(twin, dtypes, wide or codes, rewind)  # Scales stay float32.
        except MissingInternal:
            raise
        except Exception as error:
            self.places.note_new_nodes(wide)
            self._give_up(call, twin, error)
            return returned
        finally:
            if resume is not None:
                resume()
        first = twin.args[0] if twin.traits.name == "to" else next(flat([shadowed]), None)
        self.places.note_new_nodes(getattr(first, "dtype", None) is not self._narrow.dtype)
        self._truths = list(call.results(returned))
        twin.truth = next(iter(self._truths), None)
        self._examine(twin, shadowed, rounding)
        self._keep(call, twin, returned, shadowed)
        if type(returned) is bool and returned != shadowed and not self.ledger.harmed:
            reason = "the narrow run would take the other branch here"
            self.ledger.doubt(self.places.site(call.name, call.node), reason)
        return returned

    def _give_up(self, call: Invocation, twin: Invocation, error: Exception) -> None:
        """Sampling from NaNs raises. So may indices and masks, once the runs have chosen apart."""
        tensors = [x for x in flat(twin.args) if isinstance(x, Tensor)]
        for x in tensors:
            self.judge.condemn(x)
        for x in call.written():
            self._shadows.drop(x)
        if not self.ledger.harmed and all(map(is_float, tensors)):
            reason = f"on narrow values it raises {type(error).__name__}"
            self.ledger.doubt(self.places.site(call.name, call.node), reason)

    def _examine_one(self, call: Invocation, result: object, index: int) -> None:
        call.truth = self._truths[index] if index < len(self._truths) else None
        super()._examine_one(call, result, index)

    def _is_narrow(self, x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype in CONVERTIBLE and self._shadows.is_narrow(x)

    def _is_wide(self, node: Backward) -> bool:
        """Whether the operation under way computes in float32, whatever it is given."""
        if self._casts.asked is not None:
            return not self._casts.asked.narrow
        if node is None or self._casts.args:
            return _precision.inside_kept_module()
        if isinstance(node, _internals.AccumulateGrad):
            return not self._is_narrow(node.variable)
        place = self.places.forward_place(node)
        return place is not None and place.wide

    def _dtype_for(self, dtype: torch.dtype, call: Invocation, wide: bool) -> torch.dtype:
        """What an operator's argument would be. Where the caller named none, torch took it from a
        tensor: one of the Python call's or, in a backward pass, of the operation's own."""
        if dtype not in CONVERTIBLE or (wide and dtype.itemsize > 2):
            return dtype
        if dtype.itemsize == 2 or self._casts.asked is not None:
            return self._narrow.dtype
        if call.node is not None and not self._casts.args:
            floats = {x.dtype for x in call.operands if is_float(x)}
            return self._narrow.dtype if dtype in floats or not floats else dtype
        like = next(filter(is_float, flat(self._casts.args or call.args)), None)
        follows = like is not None and like.dtype is dtype and self._is_narrow(like)
        return self._narrow.dtype if follows else dtype

    def _twin(
        self, call: Invocation, written: list[Tensor], wide: bool
    ) -> tuple[Invocation | None, dict[int, torch.dtype]]:
        """The call in the converted model, or None if that is the same, and the wide dtype of each
        of its tensors, by id."""
        found: dict[int, Tensor] = {}
        originals: dict[int, Tensor] = {}
        dtypes: dict[int, torch.dtype] = {}
        doubts: list[Doubt | None] = []
        differs = False

        def twin_of(value: object) -> object:
            nonlocal differs
            if isinstance(value, Tensor):
                if id(value) not in found:
                    found[id(value)] = x = self._operand(value, call, written, wide)
                    originals[id(x)], dtypes[id(x)] = value, value.dtype
                    differs |= x is not value
                    if x.dtype is self._narrow.dtype:
                        shadow = self._shadows.entry(value)
                        doubts.append(shadow.doubt if shadow else None)
                return found[id(value)]
            if type(value) is torch.dtype:
                dtype = self._dtype_for(value, call, wide)
                differs |= dtype is not value or (self._narrow.carried and value.itemsize == 2)
                dtypes[id(dtype)] = value
                return dtype
            return value

        args, kwargs = mapped(twin_of, (call.args, call.kwargs))
        self._saw_narrow |= bool(doubts) or id(self._narrow.dtype) in dtypes
        if not differs:
            return None, dtypes
        if any(found[id(x)] is x for x in written):  # It must not be written twice.
            for x in written:
                if found[id(x)] is x:
                    values = self._shadows.part_from_wide(x)
                    if not self.judge.taints.is_spoilt(x):  # Else it would be healed for ever.
                        self.judge.taints.move(x, values)
            return self._twin(call, written, wide)
        twin = Invocation(call.traits, args, kwargs, call.node)
        twin.wide = originals
        if not wide:
            _limits.narrow_all(twin, self._narrow)
        asked = self._casts.asked
        # Types promote, so one doubtful operand is enough. But matrices must have one dtype.
        sure = call.traits.family is F.CONTRACT and not all(doubts)
        twin.doubt = asked.doubt if asked else None if sure else next(filter(None, doubts), None)
        return twin, dtypes

    def _operand(self, x: Tensor, call: Invocation, written: list[Tensor], wide: bool) -> Tensor:
        shadow = self._shadows.entry(x)
        values = None if shadow is None else self._shadows.view(x, shadow)
        if values is None:
            if shadow is not None and shadow.values is not None:
                self.judge.condemn(shadow.values)  # It can't be followed any further.
                if x.dtype is shadow.source or any(x is each for each in written):
                    self._shadows.drop(x)
                if x.dtype is not shadow.source:
                    return x
            return self._admitted(x, call)
        if self.judge.taints.live and self.judge.taints.is_spoilt(values) and self._can_heal(x):
            self._heal(x, values)
            return x
        # Autograd casts a gradient to the dtype of the result whose gradient it is.
        if call.node is not None and shadow is not None and not wide and not self._casts.args:
            comes_in = shadow.gradient_of not in (None, _places.number_of(call.node))
            if comes_in and is_float(values) and not any(x is each for each in written):
                return self._cast(values, self._narrow.dtype, shadow.gradient_of)
        return values

    def _admitted(self, x: Tensor, call: Invocation) -> Tensor:
        """What no watched operation made is converted with the model."""
        if x.dtype not in CONVERTIBLE or not can_shadow(x):
            return x
        is_scale = call.traits.own is not None and x is not call.operands[0]
        is_scale |= call.name == "dequantize" or (not x.ndim and _places.is_called_by("torch.amp"))
        is_scale |= _places.is_called_by("lowbit.quantization._indexing")
        same = x.dtype is self._narrow.dtype and not self._narrow.carried
        if same or is_scale or _precision.inside_kept_module():
            self._shadows.put(x, None)
            return x
        everything, storage = whole(x), x.untyped_storage()
        values = self._narrow.converted(everything)
        shadow = self._shadows.put(everything, values)
        shadow.doubt = self._shadows.doubted.pop(storage, None)
        # Arithmetic on new memory shows that a kernel has filled it, where no operator is seen.
        fills = storage in self._unfilled and (call.traits.writes or call.traits.family in _FILLING)
        if not fills and any(x is each for each in call.operands):
            self.judge.admit(call, everything, values)
        found = self.judged_as(x)
        # Most weights are read once. Memory that is given back at once is the fastest to get again.
        if not (call.traits.writes or shadow.doubt or storage in self._read_before):
            self._read_before.add(storage)
            self._shadows.drop(everything)
        return found

    def _can_heal(self, x: Tensor) -> bool:
        """Under autocast a scaler's probe is inf in the wide run too, and must keep its excuse."""
        return not (self.judge.training.is_probing and is_float(x) and measure(x).bad)

    def _heal(self, x: Tensor, values: Tensor) -> None:
        self.judge.condemn(values)
        self.judge.taints.use(values)
        self._shadows.put(x, None)

    def _run_twin(
        self,
        twin: Invocation,
        dtypes: dict[int, torch.dtype],
        wide: bool,
        rewind: Callable[[], None] | None,
    ) -> object:
        narrow, traits = self._narrow, twin.traits
        wider = dtypes.get(id(narrow.dtype), torch.float32)
        if rewind is not None:
            rewind()
        if traits.recurrent:  # A gradient reads the notes of the forward pass, so they go alike.
            return narrow.run_wider(twin, wider, dtypes, not wide)
        if traits.own is not None or (traits.draws and "attention" not in traits.name):
            first = next(filter(is_float, flat(twin.args)), None)
            rounds = not wide and (first is None or first.dtype is narrow.dtype)
            return narrow.run_wider(twin, wider, dtypes, rounds or (traits.draws and not wide))
        if wide and traits.name != "to" and id(narrow.dtype) not in dtypes:
            return narrow.run_wider(twin, torch.float32, rounds=False)
        if traits.family is F.CONTRACT:
            self._match_matrices(twin)
        try:
            return narrow.run(twin)
        except (RuntimeError, TypeError) as error:  # It has no such kernel, or none for a mix.
            if "without overflow" in str(error) and not narrow.carried:
                reason = f"it raises, as its number does not fit {narrow.fmt}: take it from finfo"
                self.ledger.doubt(self.places.site(twin.name, twin.node), reason)
            elif all(x.dtype is narrow.dtype for x in twin.operands if is_float(x)):
                self._casts.note_no_kernel(twin.name)
            if rewind is not None:
                rewind()
            full = {i: x for i, x in dtypes.items() if x.itemsize > 2}
            return narrow.run_wider(twin, torch.float32, full)

    def _match_matrices(self, twin: Invocation) -> None:
        """A model casts before its matrices meet, often in a branch that the wide run skips."""
        dtype, fmt = self._narrow.dtype, self._narrow.fmt
        floats = [x for x in twin.operands if is_float(x)]
        others = [x for x in floats if x.dtype is not dtype and can_shadow(x)]
        if not others or len(others) == len(floats) or twin.traits.writes:
            return
        if not (self.ledger.harmed and any(measure(x, fmt).over for x in others)):
            casts = {id(x): self._cast(x, dtype, twin.node, twin.doubt) for x in others}
            twin.args = mapped(lambda x: casts.get(id(x), x), twin.args)
            del twin.operands

    def _cast(
        self, x: Tensor, dtype: torch.dtype, node: Backward, doubt: Doubt | None = None
    ) -> Tensor:
        """A shadow in another dtype, with the same strides."""
        if x.dtype is dtype:
            return x
        stretch = stretch_of(x)
        stretch = self._narrow.cast(stretch) if dtype is self._narrow.dtype else stretch.to(dtype)
        result, call = stretch.as_strided(x.shape, x.stride()), Invocation(CAST, (x,), {}, node)
        call.doubt = doubt
        self.judge.examine(call, result, 0)
        return result

    def _keep(self, call: Invocation, twin: Invocation, returned: object, shadowed: object) -> None:
        """Makes the results of `twin` the shadows of those of `call`."""
        taints, written = self.judge.taints, call.written() if call.traits.writes else ()
        spoilt = (
            twin is not call and bool(taints.live) and any(map(taints.is_spoilt, twin.operands))
        )
        number = None if call.node is None else _places.number_of(call.node)
        for x, values in zip(call.results(returned), twin.results(shadowed)):
            if not isinstance(x, Tensor) or not isinstance(values, Tensor) or not can_shadow(x):
                continue
            if spoilt and self._can_heal(x):
                self._heal(x, values)
            elif x.shape != values.shape:  # The values decide it, as those of a mask do.
                self.judge.condemn(values)
                self._shadows.drop(x)
            elif not any(x is each for each in written) or self.judged_as(x) is x is not values:
                laid_out = x if values is x else laid_out_as(x, values)
                if laid_out is not values:
                    taints.move(values, laid_out)
                shadow = self._shadows.put(x, None if values is x else laid_out)
                shadow.doubt, shadow.gradient_of = twin.doubt, number

    def _view(self, func: Operator, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        with _internals.no_torch_function():
            source = args[0] if args and isinstance(args[0], Tensor) else None
            if self.places.has_new_nodes():
                self.places.note_new_nodes(not self._is_narrow(source))
            result = traits.run(*args, **kwargs)
            node = self.places.backward_node()
            if traits.acts:  # Other processes may have written to them.
                for x in filter(is_float, flat(args)):
                    self._shadows.drop(x)
            elif traits.name.startswith(_FRESH):
                self._made(Invocation(traits, args, kwargs, node), result)
            elif source is not None and isinstance(result, (Tensor, list, tuple)):
                self._shadows.pass_on(source, result)
                if self._casts.is_casting or isinstance(node, _internals.AccumulateGrad):
                    self._recast(source, result, node)
                if self.judge.taints.live and func.is_view:
                    self._viewed(source, result)
            return result

    def _recast(self, source: Tensor, result: object, node: Backward) -> None:
        """For a cast that does nothing in the wide run, and for a gradient as it is stored."""
        if not is_float(result) or not can_shadow(result) or not can_shadow(source):
            return
        wide, asked = self._is_wide(node), self._casts.asked
        given = self._operand(source, Invocation(CAST, (source,), {}, None), [], wide)
        doubt, shadow = asked and asked.doubt, self._shadows.entry(source)
        if shadow is not None and shadow.gradient_of is not None and node is None:
            node = shadow.gradient_of
        values = self._cast(given, result.dtype if wide else self._narrow.dtype, node, doubt)
        self._saw_narrow |= not wide
        if self._casts.is_casting or values is not given:
            alone = self._casts.is_casting
            self._shadows.put(result, None if values is source else values, alone).doubt = doubt

    def _made(self, call: Invocation, result: object) -> None:
        """`result` is new memory. If it is narrow it needs no entry, and is converted when read."""
        if not is_float(result) or not can_shadow(result):
            return
        if call.name.startswith(_FRESH[:2]):
            self._unfilled.add(result.untyped_storage())
        left, lifted = self._casts.left_torch, call.name.startswith("lift")
        if lifted and result.ndim:
            self.judge.taints.note_import()
        if lifted and left is not None and result.ndim:
            self.ledger.doubt(left, "values leave torch here, and others come back")
        wide, asked = self._is_wide(call.node), self._casts.asked
        call.args = () if lifted else call.args
        if self._dtype_for(result.dtype, call, wide) is not self._narrow.dtype:
            self._shadows.put(result, None)
        elif lifted and not result.ndim and math.isfinite(number := result.item()):
            limit = _limits.narrowed(number, self._narrow)
            if isinstance(limit, float) and limit != number:
                self._shadows.put(result, torch.full_like(result, limit, dtype=self._narrow.dtype))
        elif asked is not None and asked.doubt is not None:
            self._shadows.doubt(result, asked.doubt)

    def judged_as(self, x: Tensor) -> Tensor:
        shadow = self._shadows.entry(x)
        values = None if shadow is None else self._shadows.view(x, shadow)
        return x if values is None else values

    def _rewritten(self, call: Invocation, weight: Tensor) -> Tensor:
        if not self._is_narrow(weight) or not can_shadow(weight):
            self._shadows.put(weight, None)
            return weight
        self._shadows.put(whole(weight), self._narrow.converted(whole(weight)))
        call.truth = weight
        return self.judged_as(weight)

    def entering(self, module: nn.Module) -> None:
        """Converting a module leaves alone the tensors that are neither weights nor buffers."""
        for x in vars(module).values():
            if type(x) is Tensor:
                with unobserved():
                    if can_shadow(x) and self._shadows.entry(x) is None:
                        self._shadows.put(x, None)
        super().entering(module)

    def finish(self, dropped_too: bool) -> None:
        super().finish(dropped_too)
        if self.ledger.ranges and not (self._saw_narrow or self._narrow.sources):
            reason = "nothing would be converted, as it makes all its tensors itself"
            self.ledger.doubt(NOWHERE, f"{reason}: pass them as arguments")
