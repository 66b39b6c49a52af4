"""Follows each storage from its first sight to the moment it is freed."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jitcount.capture.base.describe import describe
from jitcount.capture.base.patching import storage_of
from jitcount.graph import Op, Role, Storage

# What a storage's contents were derived from, as bits.
FROM_PARAMETER, FROM_BUFFER, FROM_INPUT = 1, 2, 4
_ORIGINS = {"parameter": FROM_PARAMETER, "buffer": FROM_BUFFER, "input": FROM_INPUT}


class Tracked(weakref.ref):
    """What the capture knows about a live storage."""

    __slots__ = ("blank", "computed", "deferred", "derived_from", "key", "storage", "weight_number")

    key: int
    storage: Storage
    derived_from: int
    weight_number: int  # the number of the weight that it was derived from, or 0
    computed: bool  # False: its contents were never worked out
    deferred: bool  # a weightless run skips the kernels that use it
    blank: Op | None  # the op that allocated it, until some kernel writes to it


def memory_of(tensor: Tensor) -> Any:
    """The object whose life is that of the tensor's memory."""
    try:
        return storage_of(tensor)
    except (RuntimeError, NotImplementedError):  # sparse and oneDNN tensors have no storage
        return tensor


class Storages:
    def __init__(self, unknown_role: Role, keep_existing: bool) -> None:
        self.live: dict[int, Tracked] = {}
        self.clock = 0  # kernels finished
        self.held: Counter[str] = Counter()
        # The memory of all that was there before the run, which a replay starts from.
        self.existing: dict[Storage, Any] | None = {} if keep_existing else None
        self.has_meta_tensors = False
        self._unknown_role = unknown_role
        self._sources = 0

    def _on_free(self, tracked: Tracked) -> None:
        if self.live.pop(tracked.key, None) is not None:
            tracked.storage.freed = self.clock

    def track(self, memory: Any, role: Role, born: int | None, origin: int, source: int) -> Tracked:
        nbytes = describe(memory).nbytes if isinstance(memory, Tensor) else memory.nbytes()
        tracked = Tracked(memory, self._on_free)
        tracked.key = key = id(memory)
        tracked.storage = Storage(nbytes, role, born)
        tracked.derived_from, tracked.weight_number = origin, source
        tracked.computed, tracked.deferred, tracked.blank = True, False, None
        self.live[key] = tracked
        return tracked

    def find(self, tensor: Tensor, role: Role | None = None) -> Tracked:
        """The tensor's storage. One that no kernel made was there before the run."""
        memory = memory_of(tensor)
        tracked = self.live.get(id(memory))
        if tracked is not None:
            return tracked
        role = role or ("parameter" if isinstance(tensor, torch.nn.Parameter) else self._unknown_role)
        self._sources += 1
        tracked = self.track(memory, role, None, _ORIGINS[role], 0 if role == "input" else self._sources)
        tracked.deferred = role == "parameter"
        self.held[role] += tracked.storage.nbytes
        if self.existing is not None:
            self.existing[tracked.storage] = memory
            if tensor.is_meta:
                self.mark_absent(tracked)
        return tracked

    def declare(self, tensors: Iterable[Tensor], role: Role) -> None:
        for tensor in tensors:
            if not torch.nn.parameter.is_lazy(tensor):
                for part in _parts(tensor):
                    self.find(part, role)

    def mark_absent(self, tracked: Tracked) -> None:
        tracked.computed, tracked.deferred = False, True
        self.has_meta_tensors = True

    def reassign(self, tracked: Tracked, role: Role) -> None:
        storage = tracked.storage
        if storage.born is None:
            self.held[storage.role] -= storage.nbytes
            self.held[role] += storage.nbytes
        storage.role = role

    def stop(self) -> list[Tracked]:
        """Ends the timeline: what is alive now outlives the run."""
        survivors = list(self.live.values())
        self.live.clear()
        return survivors


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this class only wrap others, whose kernels are the real work."""
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def _parts(tensor: Any) -> list[Tensor]:
    if type(tensor) is torch.nn.Parameter or not is_wrapper(type(tensor)):
        return [tensor]
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [part for each in inner if isinstance(each, Tensor) for part in _parts(each)]
