"""Puts a model and its inputs back as they were."""

from __future__ import annotations

import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jitcount.capture.base.patching import TensorBase, patched, unobserved
from jitcount.capture.base.storages import memory_of

_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device})
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, set, list})
_STDLIB_RECORDS = frozenset({"SimpleNamespace", "Namespace", "UserDict", "UserList"})
_LARGEST_ARRAY_COPIED = 1 << 24


@cache
def _holds_state(kind: type) -> bool:
    """Whether objects of this class are the user's data, and not code, locks, files or loggers."""
    package = (kind.__module__ or "").partition(".")[0]
    foreign = package in sys.stdlib_module_names and kind.__name__ not in _STDLIB_RECORDS
    return not foreign and not issubclass(kind, type) and package != "unittest"


@cache
def _slots(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member).__name__ == "member_descriptor"]


def _refill(container: Any, saved: Any) -> None:
    """Goes through the base class, because a subclass may forbid or redefine changes."""
    base: Any = next(kind for kind in (OrderedDict, dict, list, set, deque) if isinstance(container, kind))
    base.clear(container)
    if isinstance(container, dict):
        for key, value in saved.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, saved)


class RandomState:
    """The global generators of Python, NumPy and torch."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch = TorchRandomState()

    def changed_outside_torch(self) -> bool:
        now: Any = np.random.get_state()
        before: Any = self._numpy
        return random.getstate() != self._python or now[2:] != before[2:] or (now[1] != before[1]).any()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._torch.restore()


class TorchRandomState:
    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._cuda)


class Snapshot:
    """Attributes and containers are copied at once; a tensor's data only when it is about to change."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.containers: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._empty: list[Any] = []
        self._classes: list[tuple[Any, type]] = []
        self._leaves: list[tuple[Tensor, bool, Tensor | None]] = []
        self._undo: list[Callable[[], Any]] = []
        self._backups: dict[int, tuple[Any, Any]] = {}
        self._guarded: set[int] = set()

    def exclude(self, *objects: Any) -> None:
        self._seen.update(map(id, objects))
        self._guarded.update(map(id, objects))

    def add(self, root: Any) -> list[Tensor]:
        """Saves all that can be reached from `root`, and returns the tensors that are new."""
        first, seen, pending = len(self.tensors), self._seen, [root]
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Tensor):
                self._add_tensor(item)
            elif type(item) is dict:
                self._add_mapping(item, pending)
            else:
                self._add_object(item, pending)
        return self.tensors[first:]

    def _add_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        if type(tensor) is not Tensor:
            self._classes.append((tensor, type(tensor)))  # a lazy parameter changes its class
            if tensor.is_leaf:
                self._leaves.append((tensor, tensor.requires_grad, tensor.grad))

    def _add_mapping(self, mapping: dict[Any, Any], pending: list[Any]) -> None:
        self.containers.append((mapping, dict(mapping)))
        empty = self._empty
        for key, value in mapping.items():
            kind = type(value)
            if kind in _ATOMS:
                continue
            if kind not in _PLAIN_CONTAINERS:
                if kind is not tuple or not _ATOMS.issuperset(map(type, value)):
                    pending.append(value)
            elif not value:
                empty.append(value)
            elif kind is OrderedDict and isinstance(key, str) and key.endswith("_hooks"):
                self.containers.append((value, dict(value)))  # what a hook collects is its owner's
            else:
                pending.append(value)

    def _add_object(self, item: Any, pending: list[Any]) -> None:
        kind: Any = type(item)
        if isinstance(item, dict):
            self._add_mapping(item, pending)
        elif isinstance(item, (tuple, list, set, deque)):
            if not isinstance(item, tuple):
                self.containers.append((item, list(item)))
            pending += [each for each in item if type(each) not in _ATOMS]
        elif kind is np.ndarray:
            if item.flags.writeable and item.nbytes <= _LARGEST_ARRAY_COPIED:
                self._on_restore(np.copyto, item, item.copy())
        elif kind is torch.Generator:
            self.guard_generator(item)
        elif kind is random.Random:
            self._on_restore(item.setstate, item.getstate())
        elif kind is np.random.RandomState:
            self._on_restore(item.set_state, item.get_state(legacy=False))
        elif kind is np.random.Generator:
            self._on_restore(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif kind is torch._C.ScriptModule:
            for name, value in torch._C._jit_debug_module_iterators(item)["named_attributes"]:  # type: ignore[attr-defined]
                if isinstance(value, (Tensor, int, float, list, dict)):
                    self._on_restore(item.setattr, name, value)
                    pending.append(value)
        if _holds_state(kind):
            self._classes.append((item, kind))  # so does a lazy module
            if kind.__dictoffset__ and type(attributes := vars(item)) is dict:
                self._add_mapping(attributes, pending)
            for slot in _slots(kind):
                self._add_slot(item, slot, pending)

    def _add_slot(self, item: Any, slot: Any, pending: list[Any]) -> None:
        try:
            value = slot.__get__(item)
        except AttributeError:
            return
        self._on_restore(slot.__set__, item, value)
        pending.append(value)

    def _on_restore(self, function: Callable[..., Any], *args: Any) -> None:
        self._undo.append(lambda: function(*args))

    def guard_generator(self, generator: torch.Generator) -> None:
        self._on_restore(generator.set_state, generator.get_state())

    def guard_tensor(self, tensor: Tensor) -> None:
        """Saves which memory the tensor views, and how, and its version."""
        if id(tensor) in self._guarded:
            return
        self._guarded.add(id(tensor))
        with unobserved():
            data = TensorBase.data.__get__(tensor)
            version = None if tensor.is_inference() else tensor._version
        if version is not None:
            self._on_restore(torch._C._autograd._unsafe_set_version_counter, (tensor,), (version,))
        self._on_restore(TensorBase.data.__set__, tensor, data)

    def guard_memory(self, memory: Any) -> None:
        if id(memory) not in self._backups:
            with unobserved():
                self._backups[id(memory)] = (memory, memory.clone())

    def original(self, memory: Any) -> Any:
        """The memory's contents as they were at first."""
        return self._backups.get(id(memory), (None, memory))[1]

    def memory_ids(self) -> set[int]:
        return {id(memory_of(each)) for each in self.tensors if not torch.nn.parameter.is_lazy(each)}

    @contextmanager
    def guarding_data(self) -> Iterator[None]:
        """`tensor.data = other` is the one change to a tensor that no kernel shows."""
        inherited: Any = Tensor.data

        def assign(tensor: Tensor, data: Tensor) -> None:
            if id(tensor) in self._seen:
                self.guard_tensor(tensor)
            inherited.__set__(tensor, data)

        with patched(Tensor, data=property(inherited.__get__, assign)):
            yield

    def restore(self) -> None:
        with unobserved():
            for memory, backup in self._backups.values():
                if not isinstance(memory, Tensor) and memory.nbytes() != backup.nbytes():
                    memory.resize_(backup.nbytes())
                memory.copy_(backup)
            while self._undo:
                self._undo.pop()()
            self._backups.clear()
            for tensor, requires_grad, grad in self._leaves:
                if tensor.grad is not grad or tensor.requires_grad != requires_grad:
                    tensor.requires_grad, tensor.grad = requires_grad, grad
        for item, kind in self._classes:
            if type(item) is not kind:
                item.__class__ = kind
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self.containers:
            if type(saved) is dict:
                changed = container.keys() != saved.keys() or any(
                    map(is_not, container.values(), saved.values())
                )
            else:
                changed = len(container) != len(saved) or any(map(is_not, container, saved))
            if changed:
                _refill(container, saved)
