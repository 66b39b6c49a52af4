"""The dispatch mode that sees every kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jitcount.capture.base.describe import freeze
from jitcount.capture.base.facts import COMPOSITE, KernelFacts, facts_memo, remember
from jitcount.capture.base.patching import TensorBase, get_tracing_state, set_tracing_state
from jitcount.capture.base.storages import FROM_INPUT, Storages, Tracked, is_wrapper, memory_of
from jitcount.capture.kernels import canary
from jitcount.capture.kernels.activity import ActivityOptions, observe_synapse
from jitcount.capture.kernels.scopes import Scopes
from jitcount.graph import UNSEEN_KERNEL, Call, Op, Schema

if TYPE_CHECKING:
    from jitcount.capture.base.snapshot import Snapshot
    from jitcount.capture.ops.tracer import Tracer
    from jitcount.capture.weightless.skipping import Weightless

_UNSEEN = Schema(UNSEEN_KERNEL)
_NO_KEYWORDS: dict[str, Any] = {}
_offset_of = TensorBase.storage_offset

# The observers that are running, outermost first.
ACTIVE: list[Observer] = []


class Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this asks for slows each kernel, and nothing compiles in a capture

    def __init__(self, scopes: Scopes, storages: Storages, activity: ActivityOptions | None = None) -> None:
        super().__init__()
        self.scopes, self.storages, self.activity = scopes, storages, activity
        self.ops: list[Op] = []
        self.tracer: Tracer | None = None
        self.weightless: Weightless | None = None
        # Which snapshot, if any, must save this memory before it changes.
        self.guardian: Callable[[Any], Snapshot | None] = lambda memory: None
        self.on_kernel: Callable[[Op, list[Tracked], list[Tracked]], None] | None = None
        self.busy = False  # inside a kernel, or while a nested analysis runs
        self.read_values = False
        self.drew_random = False
        self.exported_in: int | None = None  # the scope in which data last left for NumPy
        # If set, routine kernels on activations go unrecorded; untracked memory is then an activation.
        self.contractions_only = False
        self._routine: dict[int, bool] = {}  # by operator: whether it works in place
        self.memo = facts_memo()
        self.memo_limit = 10_000

    @contextmanager
    def running(self) -> Iterator[None]:
        ACTIVE.append(self)
        try:
            with self:
                yield
        finally:
            ACTIVE.remove(self)
            self.busy = self.scopes.suspended = True  # for any patch that a late import has kept

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or _NO_KEYWORDS
        if self.busy:
            return func(*args, **kwargs)
        if id(func) in self._routine and not types and self._on_activation(args[0], func):
            return func(*args, **kwargs)
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # the subclass runs, and its kernels come back here
        state = get_tracing_state()
        if state:
            set_tracing_state(None)
        self.busy = True
        try:
            tensors: list[Tensor] = []
            key: Any = (id(func), freeze(args, tensors))
            if kwargs:
                key = (key, tuple(kwargs), freeze(kwargs.values(), tensors))
            facts = self.memo.get(key)
            if facts is None:
                facts = KernelFacts(func, args, kwargs)
                remember(self.memo, key, facts, self.memo_limit)
            if self.contractions_only and facts.is_routine:
                self._routine[id(func)] = bool(facts.written)
            if not facts.decomposes and facts.schema.name != "higher_order::cond":
                return self._run(facts, args, kwargs, tensors, state)
        finally:
            self.busy = False
            if state:
                set_tracing_state(state)
        with self:
            if facts.decomposes:
                return func._op_dk(COMPOSITE, *args, **kwargs)
            predicate, on_true, on_false, operands = args
            return (on_true if predicate else on_false)(*operands)

    def _on_activation(self, first: Any, func: Any) -> bool:
        """Whether a routine kernel can neither make a weight nor change what must be restored."""
        if type(first) is not Tensor:
            return False
        tracked = self.storages.live.get(id(memory_of(first)))
        if tracked is None:
            return True
        in_place = self._routine[id(func)]
        return bool(tracked.derived_from & FROM_INPUT) and not (in_place and tracked.storage.born is None)

    def _run(
        self,
        facts: KernelFacts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        state: Any,
    ) -> Any:
        storages, weightless = self.storages, self.weightless
        live = storages.live
        if facts.is_constant and id(memory_of(tensors[0])) not in live:
            self._adopt_constant(tensors[0])
        inputs = [storages.find(tensor) for tensor in tensors]
        offsets = [_offset_of(tensor) for tensor in tensors] if facts.replayable else [0] * len(tensors)
        origin = source = 0
        for index in facts.used:
            tracked = inputs[index]
            origin |= tracked.derived_from
            source = source or tracked.weight_number
            if tracked.blank is not None and index in facts.needs_data:
                self.check_blank(tracked)
        self.read_values |= facts.reads_values
        self.drew_random |= facts.is_random
        skipped = weightless is not None and weightless.decide(facts, args, kwargs, tensors, inputs)
        synapse = (
            observe_synapse(facts, args, tensors, inputs, offsets, self.activity)
            if facts.is_contraction
            else None
        )
        if facts.written or facts.generator:
            self._guard(facts, args, kwargs, tensors, inputs, skipped)

        outputs: list[Tensor] = []
        if weightless is not None and skipped:
            result, call = weightless.skip(facts, args, kwargs, tensors, outputs)
        else:
            result = facts.func(*args, **kwargs)
            call = facts.call_for(result, outputs)

        # Tuples, which the garbage collector stops visiting; lists would slow it as the run grows.
        op = Op(
            call, self.scopes.current, "forward", tuple([each.storage for each in inputs]), tuple(offsets)
        )
        op.synapse = synapse
        made = []
        for tensor in outputs:
            memory = memory_of(tensor)
            tracked = live.get(id(memory))  # type: ignore[assignment]
            if tracked is None:
                tracked = storages.track(memory, "activation", storages.clock, origin, source)
                if skipped:
                    tracked.computed, tracked.deferred = False, True
                elif facts.is_blank and tracked.storage.nbytes:
                    tracked.blank = op
                    # Any kernel may be the first to read it, so from here on none goes unrecorded.
                    self.contractions_only = False
                    self._routine.clear()
                    if type(tensor) is Tensor and not tensor.is_meta:
                        canary.plant(memory)
            made.append(tracked)
        op.writes = tuple([each.storage for each in made])
        for index in facts.written:
            self._after_write(facts, inputs[index], origin, source, skipped)
        if facts.is_constant and self.exported_in == op.scope and tensors[0].numel() > 1:
            op.call, self.exported_in = Call(_UNSEEN, call.inputs, call.outputs), None
        storages.clock += 1
        self.ops.append(op)
        if weightless is not None:
            weightless.log(facts, op)
        if self.tracer is not None:
            self.tracer.attach(op, outputs, state)
        if self.on_kernel is not None:
            self.on_kernel(op, inputs, made)
        return result

    def _adopt_constant(self, tensor: Tensor) -> None:
        """`torch.tensor(...)` allocates before any kernel runs."""
        memory = memory_of(tensor)
        tracked = self.storages.track(memory, "activation", self.storages.clock, 0, 0)
        if self.storages.existing is not None:
            self.storages.existing[tracked.storage] = memory.clone()

    def _guard(
        self,
        facts: KernelFacts,
        args: Any,
        kwargs: Any,
        tensors: list[Tensor],
        inputs: list[Tracked],
        skipped: bool,
    ) -> None:
        for index in facts.written:
            if inputs[index].storage.born is None and (snapshot := self.guardian(memory := inputs[index]())):
                snapshot.guard_tensor(tensors[index])
                if not skipped and (not facts.is_view or "resize" in facts.schema.name):
                    snapshot.guard_memory(memory)
        if facts.generator and (snapshot := self.guardian(None)):
            for generator in (*args, *kwargs.values()):
                if isinstance(generator, torch.Generator):
                    snapshot.guard_generator(generator)

    def _after_write(
        self, facts: KernelFacts, tracked: Tracked, origin: int, source: int, skipped: bool
    ) -> None:
        storage, memory = tracked.storage, tracked()
        if not isinstance(memory, Tensor) and memory is not None and memory.nbytes() > storage.nbytes:
            if storage.nbytes == 0 and storage.born is not None:
                storage.born = self.storages.clock
            storage.nbytes = memory.nbytes()
        if not facts.is_view:
            tracked.blank = None
            if storage.role != "parameter":
                tracked.derived_from |= origin
                tracked.weight_number = tracked.weight_number or source
            if skipped:
                tracked.computed, tracked.deferred = False, True

    def check_blank(self, tracked: Tracked) -> None:
        """Memory that no kernel wrote is being used. If something else wrote it, that work was not seen."""
        op, tracked.blank, memory = tracked.blank, None, tracked()
        if op is None or memory is None or memory.device.type == "meta" or canary.is_intact(memory):
            return
        op.call = Call(_UNSEEN, op.call.inputs, op.call.outputs)
        if self.weightless is not None:
            self.weightless.saw_unseen_work(tracked)


@contextmanager
def outer_captures_suspended() -> Iterator[None]:
    """Lets an analysis run inside another capture without becoming a part of it."""
    outer = [(observer, observer.busy, observer.scopes.suspended) for observer in ACTIVE]
    state = get_tracing_state()
    try:
        set_tracing_state(None)
        for observer in ACTIVE:
            observer.busy = observer.scopes.suspended = True
        yield
    finally:
        for observer, busy, suspended in outer:
            observer.busy, observer.scopes.suspended = busy, suspended
        set_tracing_state(state)
