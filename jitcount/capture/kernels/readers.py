"""Catches the ways of reading a tensor's data that bypass the dispatcher."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from jitcount.capture.base.patching import patched
from jitcount.capture.base.storages import memory_of
from jitcount.capture.kernels.observer import Observer

# `torch.tensor([a, b])` calls the scalar conversions with dispatch modes switched off.
_READERS = ("tolist", "__repr__", "item", "__bool__", "__int__", "__float__", "__complex__", "__index__")
# These hand out the memory itself, so it may also change unseen.
_EXPORTERS = ("numpy", "__dlpack__", "data_ptr", "untyped_storage", "apply_", "map_", "map2_")


@contextmanager
def watching_reads(observer: Observer) -> Iterator[None]:
    thread = threading.get_ident()

    def before_read(tensor: Tensor, how: str) -> None:
        if observer.busy:
            return
        observer.read_values = True
        with torch._C.DisableTorchFunction():
            tracked = observer.storages.live.get(id(memory_of(tensor)))
        if how in ("numpy", "__dlpack__") and threading.get_ident() == thread:
            observer.exported_in = observer.scopes.current
        if observer.weightless is not None and tracked is not None:
            observer.weightless.before_read(tracked, f"Tensor.{how}", exports=how in _EXPORTERS)

    def reader(name: str) -> Callable[..., Any]:
        original = getattr(Tensor, name)

        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            before_read(tensor, name)
            return original(tensor, *args, **kwargs)

        return read

    def splitter(original: Callable[..., Any]) -> Callable[..., Any]:
        def tensor_split(*args: Any, **kwargs: Any) -> Any:
            for points in (*args[1:], *(value for name, value in kwargs.items() if name != "input")):
                if isinstance(points, Tensor):
                    before_read(points, "tensor_split")
            return original(*args, **kwargs)

        return tensor_split

    methods = {name: reader(name) for name in _READERS + _EXPORTERS}
    with (
        patched(Tensor, tensor_split=splitter(Tensor.tensor_split), **methods),
        patched(torch, tensor_split=splitter(torch.tensor_split)),
    ):
        yield
