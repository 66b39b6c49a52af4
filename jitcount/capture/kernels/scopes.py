"""Which module is being called."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from jitcount.capture.base.describe import is_strided, summarise
from jitcount.capture.base.patching import (
    TensorBase,
    get_tracing_state,
    patched,
    set_tracing_state,
    unobserved,
)
from jitcount.capture.base.storages import Storages
from jitcount.capture.base.tree import ModuleTree, is_untraceable
from jitcount.errors import module_label
from jitcount.graph import ModuleCall, Scope, TensorRef

# TorchScript runs these nodes itself, without the dispatcher.
_FUSED_NODES = (
    "prim::mkldnn_convolution",
    "prim::TensorExprGroup",
    "prim::TensorExprDynamicGroup",
    "prim::oneDNNFusionGroup",
    "prim::FusionGroup",
)


def _ran_fused_code() -> bool:
    graph: Any = torch._C._last_executed_optimized_graph()
    return graph is not None and any(graph.findNode(kind) for kind in _FUSED_NODES)


class Scopes:
    """Pushes and pops a scope around each module call.

    It wraps `Module._call_impl`. Hooks on the modules would turn off TransformerEncoderLayer's fast
    path, and so change the cost that is being measured.
    """

    def __init__(self, tree: ModuleTree, storages: Storages, keep_calls: bool = True) -> None:
        self.tree = tree
        self.table = [Scope(0, -1)]
        self.current = 0
        self.calls: list[ModuleCall] = []
        self.on_change: Callable[[], None] | None = None
        self.suspended = False
        self.gaps: set[str] = set()
        self.failure: tuple[BaseException, str] | None = None
        self._storages = storages
        self._keep_calls = keep_calls
        self._numbers: dict[tuple[int, int], int] = {}

    def label(self) -> str:
        return module_label(self.tree.modules[self.table[self.current].module].name)

    def _enter(self, module: int) -> int:
        caller = self.current
        if self.table[caller].module == module:
            return caller
        scope = self._numbers.get((caller, module))
        if scope is None:
            scope = self._numbers[caller, module] = len(self.table)
            self.table.append(Scope(module, caller))
        return scope

    def move_to(self, scope: int) -> None:
        self.current = scope
        if self.on_change is not None:
            self.on_change()

    def _references(self, items: Iterable[tuple[Any, Any]]) -> list[TensorRef]:
        state = get_tracing_state()
        if state:
            set_tracing_state(None)
        try:
            with torch._C.DisableTorchFunction():
                find = self._storages.find
                return [
                    TensorRef(
                        key,
                        find(item).storage,
                        TensorBase.storage_offset(item),
                        tuple(item.size()),
                        item.stride(),
                    )
                    for key, item in items
                    if type(item) is Tensor and is_strided(item)
                ]
        finally:
            if state:
                set_tracing_state(state)

    def _record_call(self, scope: int, start: int, arguments: list[TensorRef], result: Any) -> None:
        if type(result) is not Tensor and isinstance(result, Mapping):
            results: Any = result.items()
        else:
            results = enumerate(result) if isinstance(result, (tuple, list)) else [(0, result)]
        self.calls.append(
            ModuleCall(scope, start, self._storages.clock, tuple(arguments), tuple(self._references(results)))
        )

    def _note_failure(self, error: BaseException, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.failure is None or self.failure[0] is not error:
            with unobserved():
                inputs = summarise(args, kwargs)
            self.failure = (error, f"{self.label()} ({type(module).__name__}) failed on inputs ({inputs})")

    @contextmanager
    def watching(self, explain_failures: bool = True) -> Iterator[None]:
        call, index_of, thread = nn.Module._call_impl, self.tree.index, threading.get_ident()
        storages, keep_calls = self._storages, self._keep_calls

        def scoped_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            index = index_of.get(id(module))
            if threading.get_ident() != thread:
                if index is not None or getattr(module, "_is_replica", False):
                    self.gaps.add("modules were called in another thread, whose kernels cannot be seen")
                return call(module, *args, **kwargs)
            if self.suspended:
                return call(module, *args, **kwargs)
            caller, start = self.current, storages.clock
            scope = caller if index is None else self._enter(index)
            keep = keep_calls and index is not None
            arguments = self._references([*enumerate(args), *kwargs.items()]) if keep else []
            # The kernels of a module that the tracer cannot enter are seen all the same.
            untraceable = is_untraceable(module.__class__)
            paused = untraceable and get_tracing_state()
            try:
                if paused:
                    set_tracing_state(None)
                self.move_to(scope)
                result = call(module, *args, **kwargs)
                if untraceable and isinstance(module, torch.jit.ScriptModule) and _ran_fused_code():
                    self.gaps.add(
                        f"TorchScript ran optimised code in {self.label()}, whose kernels cannot be seen"
                    )
                if keep:
                    self._record_call(scope, start, arguments, result)
                return result
            except Exception as error:
                if explain_failures:
                    self._note_failure(error, module, args, kwargs)
                raise
            finally:
                self.move_to(caller)
                if paused:
                    set_tracing_state(paused)

        with ExitStack() as stack:
            stack.enter_context(patched(nn.Module, _call_impl=scoped_call))
            for module in self.tree.objects:
                if module._compiled_call_impl is not None:  # `module.compile()` has bound the original
                    stack.enter_context(patched(module, _compiled_call_impl=None))
            yield
