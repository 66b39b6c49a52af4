"""Notices work that no dispatch mode sees: NumPy, Triton, C extensions.

Such code gets its results into torch in two ways. It fills memory from `torch.empty`, or it makes an
array that `torch.from_numpy` takes in. The op that made that tensor then becomes an unseen kernel, which no
rule prices.
"""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from jitcount.capture.base.describe import tensors_in
from jitcount.capture.base.patching import unobserved
from jitcount.capture.base.storages import Memory, Storages, Tracked, memory_of
from jitcount.capture.kernels.protocols import Executor, Kernel
from jitcount.graph import UNSEEN_KERNEL, Call, Op, Schema

_UNSEEN = Schema(UNSEEN_KERNEL)
# Written into empty memory. If it is gone and no kernel has written there, something else has.
_CANARY = b"\xa5\x5a\xc3\x7f"


class UnseenWork:
    """Watches the memory that no kernel has written."""

    def __init__(self, storages: Storages, executor: Executor) -> None:
        self._storages = storages
        self._executor = executor
        self._has_unwritten = False
        self._exported_in: int | None = None  # the scope in which data last left for NumPy

    def note_export(self, scope: int) -> None:
        """Data has left for NumPy, so the next array to come back in this scope may follow from it."""
        self._exported_in = scope

    def after_allocation(self, op: Op, kernel: Kernel) -> None:
        """For a kernel that gives memory which it did not fill."""
        if kernel.facts.is_constant:
            if self._exported_in == op.scope and kernel.tensors[0].numel() > 1:
                self._exported_in = None
                _mark_unseen(op)
            return
        for tensor, tracked in zip(kernel.outputs, kernel.results):
            if tracked.storage.nbytes and not tensor.is_meta:
                tracked.unwritten = op
                self._has_unwritten = True
                if type(tensor) is Tensor:
                    for address in _canary_addresses(tracked()):
                        ctypes.memmove(address, _CANARY, len(_CANARY))

    def before_use(self, tracked: Tracked) -> None:
        """A kernel is about to read memory that no kernel wrote."""
        self._check(tracked)
        tracked.unwritten = None

    def check_result(self, result: object) -> None:
        """To return a tensor is to use it, though no kernel may ever read it."""
        if not self._has_unwritten:
            return
        with unobserved():
            for tensor in tensors_in(result):
                tracked = self._storages.live.get(id(memory_of(tensor)))
                if tracked is not None:
                    self._check(tracked)

    def check_survivors(self) -> None:
        """At the end of the run. Memory that is merely kept may well be empty, so only a canary can tell."""
        for tracked in self._unwritten():
            memory = tracked()
            if memory is not None and _canary_addresses(memory):
                self._check(tracked)

    def undecided_ops(self) -> set[Op]:
        """The allocations that may yet turn out to be unseen kernels."""
        return {tracked.unwritten for tracked in self._unwritten() if tracked.unwritten is not None}

    def _unwritten(self) -> list[Tracked]:
        if not self._has_unwritten:
            return []
        return [tracked for tracked in list(self._storages.live.values()) if tracked.unwritten is not None]

    def _check(self, tracked: Tracked) -> None:
        """Where there is no canary, as on a GPU, memory that is used is taken to have been written."""
        allocation, memory = tracked.unwritten, tracked()
        if allocation is None or memory is None:
            return
        addresses = _canary_addresses(memory)
        if addresses and all(ctypes.string_at(address, len(_CANARY)) == _CANARY for address in addresses):
            return
        tracked.unwritten = None
        _mark_unseen(allocation)
        self._executor.saw_unseen_work(tracked)


def _mark_unseen(op: Op) -> None:
    op.call = Call(_UNSEEN, op.call.inputs, op.call.outputs)


def _canary_addresses(memory: Memory) -> list[int]:
    """The start, middle and end of host memory. In deterministic mode, its contents must stay."""
    if (
        isinstance(memory, Tensor)
        or memory.device.type != "cpu"
        or torch.are_deterministic_algorithms_enabled()
    ):
        return []
    last = memory.nbytes() // len(_CANARY) - 1
    if last < 0:
        return []
    return [memory.data_ptr() + place * len(_CANARY) for place in {0, last // 2, last}]
