"""Skips the kernels that depend on weights, until something needs their values.

Whether a model will need a value cannot be known beforehand, and its Python code should run only once. So
every kernel is logged. At the first need the log is replayed, each uncomputed tensor is filled in place,
and the run goes on for real.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from jitcount.capture.base.describe import Layout, is_ordinary, map_leaves
from jitcount.capture.base.patching import Pause, storage_of, unobserved
from jitcount.capture.base.random_state import TorchRandomState
from jitcount.capture.base.snapshot import Snapshot
from jitcount.capture.base.storages import Memory, Storages, Tracked
from jitcount.capture.kernels.protocols import Kernel
from jitcount.capture.kernels.scopes import Scopes
from jitcount.capture.weightless.replay import Step, replay
from jitcount.capture.weightless.shapes import NoShapeRule, Oversized, SameAsOperand, placeholder, predict
from jitcount.errors import ValuesAbsentError
from jitcount.graph import Call, Op, Storage

# With a mask that was computed, they only move data, so they can run on uncomputed memory.
_MASKED_LOOKUPS = ("aten::index", "aten::masked_select")
_LONGEST_REASON = 200


class StartAgainForReal(BaseException):
    """Values are needed and cannot be worked out in place. It is no Exception, so models let it pass."""


class _Prediction(Struct):
    """What a skipped kernel returns."""

    layouts: Any  # its result, with a description in place of each tensor
    call: Call | None = None


class Weightless:
    """An executor that skips what it can, and a listener that logs kernels for the replay."""

    def __init__(self, storages: Storages, scopes: Scopes, snapshot: Snapshot, pause: Pause) -> None:
        self.why_real: str | None = None  # once it is set, values were computed after all
        self._storages = storages
        self._scopes = scopes
        self._snapshot = snapshot
        self._pause = pause
        self._steps: list[Step] = []
        self._random_state: TorchRandomState | None = None  # before the latest random kernel
        self._can_replay = True
        self._fatal: BaseException | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """In deterministic mode torch fills empty tensors, which would make placeholders take real memory."""
        fills = torch._C._get_deterministic_fill_uninitialized_memory()
        torch._C._set_deterministic_fill_uninitialized_memory(False)
        try:
            yield
        finally:
            torch._C._set_deterministic_fill_uninitialized_memory(fills)

    def raise_if_fatal(self) -> None:
        """Raises again what has ended the run, in case the model swallowed it."""
        if self._fatal is not None:
            raise self._fatal

    # Skipping

    def should_skip(self, kernel: Kernel) -> bool:
        """If not, the kernel's operands hold real values on return."""
        if self.why_real is not None:
            return False
        facts = kernel.facts
        uses_weights = lacks_values = False
        for position in facts.used:
            contents = kernel.inputs[position].contents
            if contents == "uncomputed":
                uses_weights = lacks_values = True
            elif contents == "weights":
                uses_weights = True
        if facts.is_random:
            self._random_state = TorchRandomState()

        if facts.template is None:  # it could not be replayed, so no later value could be worked out
            self._need_values(f"{facts.schema.name} has no shape rule", lacks_values)
            return False
        if not uses_weights or (facts.reads_values and not lacks_values):
            return False
        obstacle = self._obstacle(kernel)
        if obstacle is not None:
            self._need_values(f"{facts.schema.name} {obstacle}", lacks_values)
            return False
        return True

    def _obstacle(self, kernel: Kernel) -> str | None:
        """Why a kernel that depends on weights cannot be skipped."""
        facts, inputs = kernel.facts, kernel.inputs
        if facts.reads_values:
            has_mask = facts.schema.name in _MASKED_LOOKUPS
            if has_mask and all(index.contents != "uncomputed" for index in inputs[1:]):
                return None
            return "reads a value"
        if not self._storages.has_meta_tensors:  # with those there is no real run to stay true to
            if facts.is_random:
                return "draws random numbers"  # skipping it would change all later draws
            for position in facts.written:
                if _is_shared_with_numpy(inputs[position]):
                    return "writes to memory that is shared with NumPy"
        if facts.schema.name == "aten::embedding" and inputs[1].contents != "uncomputed":
            _check_indices(table=kernel.tensors[0], indices=kernel.tensors[1])
        if facts.prediction is None and not facts.is_assertion:
            return self._predict(kernel)
        return None

    def _predict(self, kernel: Kernel) -> str | None:
        """Works out the result's layouts, or says why it cannot."""
        has_meta_tensors = self._storages.has_meta_tensors
        try:
            with unobserved():
                kernel.facts.prediction = _Prediction(predict(kernel.facts, has_meta_tensors))
        except Exception as error:
            if has_meta_tensors and not isinstance(error, NoShapeRule):
                raise  # the shapes do not fit, and no real kernel can say so better
            return f"has no shape rule for these inputs ({str(error).strip()[:_LONGEST_REASON]})"
        return None

    def skip(self, kernel: Kernel) -> tuple[Any, Call]:
        """An uncomputed result, and the call that it stands for."""
        facts = kernel.facts
        if facts.is_assertion:
            return None, facts.call_for(None, kernel.outputs)
        if facts.reads_values:  # a masked lookup, which is run for its shape
            result = facts.func(*kernel.args, **kernel.kwargs)
            return result, facts.call_for(result, kernel.outputs)

        prediction = facts.prediction
        if type(prediction.layouts) is Layout:  # the usual case
            result = placeholder(prediction.layouts)
            kernel.outputs.append(result)
        elif type(prediction.layouts) is tuple and all(type(each) is Layout for each in prediction.layouts):
            result = tuple(map(placeholder, prediction.layouts))
            kernel.outputs += result
        else:
            kinds = (Layout, SameAsOperand, Oversized)
            result = map_leaves(prediction.layouts, kinds, lambda predicted: _add_output(kernel, predicted))
        if prediction.call is None:
            prediction.call = facts.call_for(result, [])
        return result, prediction.call

    def on_kernel(self, op: Op, kernel: Kernel) -> None:
        """Logs each kernel that gives or changes values."""
        facts = kernel.facts
        if not facts.is_view and (op.writes or facts.written) and self.why_real is None:
            self._steps.append(Step(facts, op, self._random_state if facts.is_random else None))

    # Computing after all

    def before_read(self, tracked: Tracked, how: str, exports: bool) -> None:
        """A replay would miss what is written through memory that has been handed out."""
        is_uncomputed = tracked.contents == "uncomputed"
        if self.why_real is None and (is_uncomputed or (exports and tracked.contents == "real")):
            self._need_values(f"{how} reads a value", is_uncomputed)

    def saw_unseen_work(self, tracked: Tracked) -> None:
        """Code outside the dispatcher may have read uncomputed memory, so its result is not to be trusted."""
        if self.why_real is None:
            self._can_replay = False
            tracked.contents = "uncomputed"

    def _need_values(self, why: str, lacks_values: bool) -> None:
        reason = f"{why} in {self._scopes.label()}"
        if not self._storages.has_meta_tensors:
            self.why_real = reason
            if not self._compute(list(self._storages.live.values())):
                self._fatal = StartAgainForReal(reason)
                raise self._fatal
        elif lacks_values:
            self._fatal = ValuesAbsentError(
                f"{reason}, but the model or its inputs are on the meta device and have no values; "
                "give them real values to count this model"
            )
            raise self._fatal

    def _compute(self, candidates: list[Tracked]) -> bool:
        """Fills the uncomputed ones among these with their real values, if that can be done."""
        uncomputed = [
            (tracked, memory)  # with its memory, so that none is freed meanwhile
            for tracked in candidates
            if tracked.contents == "uncomputed" and (memory := tracked()) is not None
        ]
        if not uncomputed:
            return True
        if not self._can_replay or self._storages.has_meta_tensors:
            return False
        try:
            with self._pause, unobserved():
                values = replay(
                    self._steps, self._starting_contents, {tracked.storage for tracked, _ in uncomputed}
                )
                for tracked, memory in uncomputed:
                    self._fill(tracked, memory, values[tracked.storage])
        except Exception:  # a kernel that fails on real values fails again, in its place, in a real run
            return False
        return True

    def _starting_contents(self, storage: Storage) -> Memory:
        return self._snapshot.original(self._storages.starting_memory[storage])

    def _fill(self, tracked: Tracked, memory: Memory, values: Memory) -> None:
        if tracked.storage.born is None:
            self._snapshot.guard_memory(memory)
        length = min(memory.nbytes(), values.nbytes())
        memory[:length].copy_(values[:length])
        tracked.contents = "weights"

    def settle_leaks(self, survivors: list[Tracked], may_compute: bool) -> None:
        """Leaves no uncomputed tensor behind as data: each gets its values, or moves to the meta device."""
        suspects = [
            each for each in survivors if each.contents == "uncomputed" and each.storage.born is not None
        ]
        for generation in (1, 2):  # a full collection is slow, and seldom needed
            if any(tracked() is not None for tracked in suspects):
                gc.collect(generation)
        leaked = [tracked for tracked in suspects if tracked() is not None]
        if not leaked:
            return
        if may_compute and self._compute(leaked):
            self.why_real = "a tensor was kept beyond the run, by a hook or a cache"
        else:
            _move_to_meta({tracked.key for tracked in leaked})


def _is_shared_with_numpy(tracked: Tracked) -> bool:
    memory: Memory = tracked()
    return tracked.contents != "uncomputed" and not memory.resizable()


def _check_indices(table: Tensor, indices: Tensor) -> None:
    """A token that the vocabulary lacks is a common mistake, which only the real kernel would notice."""
    if indices.numel():
        lowest, highest = indices.aminmax()
        if lowest < 0 or highest >= len(table):
            raise IndexError(f"index out of range for an embedding of {len(table)} rows")


def _add_output(kernel: Kernel, predicted: Layout | SameAsOperand | Oversized) -> Tensor:
    if isinstance(predicted, Layout):
        tensor = placeholder(predicted)
    elif isinstance(predicted, SameAsOperand):
        tensor = kernel.tensors[predicted]
    else:
        tensor = predicted.placeholder()
    kernel.outputs.append(tensor)
    return tensor


def _move_to_meta(memory_ids: set[int]) -> None:
    """Every tensor that views one of these memories, wherever it is kept."""
    with unobserved():
        for item in gc.get_objects():
            if type(item) is Tensor and is_ordinary(item) and id(storage_of(item)) in memory_ids:
                torch._C._swap_tensor_impl(item, torch.empty_like(item, device="meta"))
