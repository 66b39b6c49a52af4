"""Catches the ways of reading a tensor's data that bypass the dispatcher."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from jitcount.capture.base.patching import Pause, patched
from jitcount.capture.base.storages import Storages, memory_of
from jitcount.capture.kernels.protocols import Executor, Kernel
from jitcount.capture.kernels.scopes import Scopes
from jitcount.capture.kernels.unseen import UnseenWork
from jitcount.graph import Op

# `torch.tensor([a, b])` calls the scalar conversions with dispatch modes switched off.
_READERS = ("tolist", "__repr__", "item", "__bool__", "__int__", "__float__", "__complex__", "__index__")
# These hand out the memory itself, so it may also change unseen.
_TO_ARRAYS = ("numpy", "__dlpack__")
_EXPORTERS = (*_TO_ARRAYS, "data_ptr", "untyped_storage", "apply_", "map_", "map2_")


class Readers:
    """Tells the executor before a value is read, and notes whether values could have steered the run."""

    def __init__(
        self, scopes: Scopes, storages: Storages, unseen: UnseenWork, executor: Executor, pause: Pause
    ) -> None:
        self.read_values = False
        self.drew_random = False
        self._scopes = scopes
        self._storages = storages
        self._unseen = unseen
        self._executor = executor
        self._pause = pause
        self._thread = threading.get_ident()

    def on_kernel(self, op: Op, kernel: Kernel) -> None:
        """Kernels read values too, as `nonzero` does."""
        if kernel.facts.reads_values:
            self.read_values = True
        if kernel.facts.is_random:
            self.drew_random = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Reads pass through here within the block, in every thread."""
        methods = {name: self._watched_method(name) for name in _READERS + _EXPORTERS}
        with (
            patched(Tensor, tensor_split=self._watched_split(Tensor.tensor_split), **methods),
            patched(torch, tensor_split=self._watched_split(torch.tensor_split)),
        ):
            yield

    def _watched_method(self, name: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        @wraps(original)  # a recording names functions by what they call themselves
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            self._before_read(tensor, name)
            return original(tensor, *args, **kwargs)

        return read

    def _watched_split(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """`tensor_split` reads a tensor of split points in C++."""

        @wraps(original)
        def tensor_split(*args: Any, **kwargs: Any) -> Any:
            for points in (*args[1:], *(value for name, value in kwargs.items() if name != "input")):
                if isinstance(points, Tensor):
                    self._before_read(points, "tensor_split")
            return original(*args, **kwargs)

        return tensor_split

    def _before_read(self, tensor: Tensor, method: str) -> None:
        if self._pause.depth:
            return
        self.read_values = True
        if method in _TO_ARRAYS and threading.get_ident() == self._thread:
            self._unseen.note_export(self._scopes.current)
        with torch._C.DisableTorchFunction():
            tracked = self._storages.live.get(id(memory_of(tensor)))
        if tracked is not None:
            self._executor.before_read(tracked, f"Tensor.{method}", exports=method in _EXPORTERS)
