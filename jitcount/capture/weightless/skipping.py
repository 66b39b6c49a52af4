"""Skips the kernels that depend on weights, until something needs their values."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch import Tensor

from jitcount.capture.base.describe import Layout, is_ordinary, map_leaves
from jitcount.capture.base.facts import KernelFacts
from jitcount.capture.base.patching import storage_of, unobserved
from jitcount.capture.base.snapshot import Snapshot, TorchRandomState
from jitcount.capture.base.storages import Tracked
from jitcount.capture.kernels.observer import Observer
from jitcount.capture.weightless.replay import Step, replay
from jitcount.capture.weightless.shapes import NoShapeRule, Oversized, SameAsOperand, placeholder, predict
from jitcount.errors import ValuesAbsentError
from jitcount.graph import Call, Op

# With a mask that was computed, they only move data, so they can run on uncomputed memory.
_MASKED_LOOKUPS = ("aten::index", "aten::masked_select")


class StartAgainForReal(BaseException):
    """Values are needed and cannot be worked out in place. It is no Exception, so models let it pass."""


class Weightless:
    """Decides which kernels to skip, and logs all of them, so that a skipped value can be made good."""

    def __init__(self, observer: Observer, snapshot: Snapshot) -> None:
        self.reason: str | None = None  # why values had to be computed after all
        self.fatal: BaseException | None = None  # kept, in case the model swallows it
        self._observer, self._storages, self._snapshot = observer, observer.storages, snapshot
        self._steps: list[Step] = []
        self._random_state: TorchRandomState | None = None
        self._can_replay = True

    def decide(
        self, facts: KernelFacts, args: Any, kwargs: Any, tensors: list[Tensor], inputs: list[Tracked]
    ) -> bool:
        """Whether to skip this kernel. If not, its operands hold real values on return."""
        deferred = missing = False
        for index in facts.used:
            deferred |= inputs[index].deferred
            missing |= not inputs[index].computed
        if facts.is_random:
            self._random_state = TorchRandomState()
        if not facts.replayable:
            self._need_values(f"{facts.schema.name} has no shape rule", missing)
            return False
        if not deferred or (facts.reads_values and not missing):
            return False
        obstacle = self._obstacle(facts, tensors, inputs)
        if obstacle:
            self._need_values(f"{facts.schema.name} {obstacle}", missing)
        return not obstacle

    def _obstacle(self, facts: KernelFacts, tensors: list[Tensor], inputs: list[Tracked]) -> str | None:
        name, absent = facts.schema.name, self._storages.has_meta_tensors
        if facts.reads_values:
            by_mask = name in _MASKED_LOOKUPS and all(each.computed for each in inputs[1:])
            return None if by_mask else "reads a value"
        if facts.is_random and not absent:
            return "draws random numbers"  # skipping it would change all later draws
        for index in facts.written:
            if inputs[index].computed and not inputs[index]().resizable() and not absent:  # type: ignore[union-attr]
                return "writes to memory that is shared with NumPy"
        if name == "aten::embedding" and inputs[1].computed and tensors[1].numel():
            lowest, highest = tensors[1].aminmax()
            if lowest < 0 or highest >= len(tensors[0]):
                raise IndexError(f"index out of range for an embedding of {len(tensors[0])} rows")
        if facts.prediction is None and not facts.is_assertion:
            try:
                with unobserved():
                    facts.prediction = [predict(facts, absent), None]
            except Exception as error:
                if absent and not isinstance(error, NoShapeRule):
                    raise  # the shapes do not fit, and no real kernel can say so better
                return f"has no shape rule for these inputs ({str(error).strip()[:200]})"
        return None

    def skip(
        self, facts: KernelFacts, args: Any, kwargs: Any, tensors: list[Tensor], outputs: list[Tensor]
    ) -> tuple[Any, Call]:
        """An uncomputed result for the kernel; its tensors are appended to `outputs`."""
        if facts.reads_values or facts.is_assertion:
            result = facts.func(*args, **kwargs) if facts.reads_values else None
            return result, facts.call_for(result, outputs)
        template, call = facts.prediction

        def make(item: Any) -> Tensor:
            kind = type(item)
            outputs.append(
                placeholder(item)
                if kind is Layout
                else tensors[item]
                if kind is SameAsOperand
                else item.placeholder()
            )
            return outputs[-1]

        result = (
            make(template)
            if type(template) is Layout
            else map_leaves(template, (Layout, SameAsOperand, Oversized), make)
        )
        if call is None:
            call = facts.prediction[1] = facts.call_for(result, [])
        return result, call

    def log(self, facts: KernelFacts, op: Op) -> None:
        if (op.writes or facts.written) and not facts.is_view:
            self._steps.append(Step(facts, op, self._random_state if facts.is_random else None))

    def before_read(self, tracked: Tracked, how: str, exports: bool) -> None:
        # A replay would miss what is written through memory that has been handed out.
        if not tracked.computed or (exports and not tracked.deferred):
            self._need_values(f"{how} reads a value", not tracked.computed)

    def saw_unseen_work(self, tracked: Tracked) -> None:
        """Code outside the dispatcher may have read uncomputed memory, so its result is not to be trusted."""
        self._can_replay = False
        tracked.computed, tracked.deferred = False, True

    def _need_values(self, why: str, missing: bool) -> None:
        reason = f"{why} in {self._observer.scopes.label()}"
        if self._storages.has_meta_tensors:
            if missing:
                self.fatal = ValuesAbsentError(
                    f"{reason}, but the model or its inputs are on the meta device and have no values; "
                    "give them real values to count this model"
                )
                raise self.fatal
            return
        self.reason, self._observer.weightless = reason, None
        if not self._compute(list(self._storages.live.values())):
            self.fatal = StartAgainForReal(reason)
            raise self.fatal

    def _compute(self, candidates: list[Tracked]) -> bool:
        """Fills the uncomputed ones among these with their real values, if that can be done."""
        wanted = {
            each.storage: (each, memory)
            for each in candidates
            if not each.computed and (memory := each()) is not None
        }
        existing = self._storages.existing or {}
        if not wanted:
            return True
        if not self._can_replay or self._storages.has_meta_tensors:
            return False
        busy, self._observer.busy = self._observer.busy, True
        try:
            with unobserved():
                values = replay(
                    self._steps, lambda storage: self._snapshot.original(existing[storage]), wanted
                )
                for storage, (tracked, memory) in wanted.items():
                    if storage.born is None:
                        self._snapshot.guard_memory(memory)
                    length = min(memory.nbytes(), values[storage].nbytes())
                    memory[:length].copy_(values[storage][:length])
                    tracked.computed = True
        except Exception:  # a kernel that fails on real values fails again, in its place, in a real run
            return False
        finally:
            self._observer.busy = busy
        return True

    def settle_leaks(self, survivors: list[Tracked], may_compute: bool) -> None:
        """Leaves no uncomputed tensor behind as data: each gets its values, or moves to the meta device."""
        suspects = [each for each in survivors if not each.computed and each.storage.born is not None]
        for generation in (1, 2):
            if any(each() is not None for each in suspects):
                gc.collect(generation)
        leaked = [each for each in suspects if each() is not None]
        if not leaked:
            return
        if may_compute and self._compute(leaked):
            self.reason = "a tensor was kept beyond the run, by a hook or a cache"
            return
        keys = {each.key for each in leaked}
        with unobserved():
            for item in gc.get_objects():
                if type(item) is Tensor and is_ordinary(item) and id(storage_of(item)) in keys:
                    torch._C._swap_tensor_impl(item, torch.empty_like(item, device="meta"))


def give_addresses_to_meta_tensors(snapshot: Snapshot) -> dict[int, Tensor]:
    """Puts an uncomputed CPU tensor in the place of each meta one, so that the model takes its CPU paths."""
    stand_ins: dict[int, Tensor] = {}
    for tensor in snapshot.tensors:
        if tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
            dense = torch.empty_like(tensor) if not tensor.is_contiguous() else tensor
            stand_in = placeholder(Layout.of(dense)._replace(device=torch.device("cpu")))
            if isinstance(tensor, torch.nn.Parameter):
                stand_in = torch.nn.Parameter(stand_in, tensor.requires_grad)
            stand_ins[id(tensor)] = stand_in
    for container, saved in snapshot.containers if stand_ins else ():
        if isinstance(container, (dict, list)):
            for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
                if id(item) in stand_ins:
                    container[key] = stand_ins[id(item)]
    return stand_ins
