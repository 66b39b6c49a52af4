"""fvcore's JitModelAnalysis: traced ops are counted by handles alone, never by their kernels."""

from __future__ import annotations

import copy
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from jitcount.counting.pricing import add_up
from jitcount.counting.settings import ANCESTOR_MODES, TRACER_WARNINGS
from jitcount.errors import ModelError
from jitcount.fvcore.jit_handles import Handle
from jitcount.graph import Graph, Inputs, Op, walk
from jitcount.handles.registry import names
from jitcount.sources import Arguments, ModelSource

T = TypeVar("T", bound="JitModelAnalysis")

# Under fvcore's own name, so that logging that is set up for it keeps working.
_logger = logging.getLogger("fvcore.nn.jit_analysis")

# What fvcore prices at zero.
_IGNORED_OPS = set(
    names(
        """
        view reshape flatten permute transpose t squeeze unsqueeze unsqueeze_ expand narrow select slice
        chunk split split_with_sizes unbind size Int ScalarImplicit
        cat stack roll gather index index_put_ masked_fill constant_pad_nd nonzero
        contiguous copy_ detach to type_as dropout
        arange empty full full_like ones zeros zeros_like new_empty new_full new_zeros
        relu relu_ clamp clamp_ max floor floor_divide remainder eq ge gt __and__ bitwise_not
        """
    )
)
# Kernels that our graph shows beside the traced ops, and a trace does not.
_NEVER_TRACED = names("lift_fresh _local_scalar_dense")
_UNCALLED = (
    "The following submodules of the model were never called during the trace of the graph. They may be "
    "unused, or they were accessed by direct calls to .forward() or via other python methods. In the latter "
    "case they will have zeros for statistics, though their statistics will still contribute to their "
    "parent calling module.\n"
)


class _Statistics(NamedTuple):
    counts: dict[str, Counter[str]]
    unsupported_ops: dict[str, Counter[str]]
    uncalled_mods: set[str]


@contextmanager
def _attention_unfused() -> Iterator[None]:
    """fvcore's hooks and gradients keep torch's transformer layers off their fast path."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


class JitModelAnalysis:
    """Counts a model's traced ops with the handles that are set. A non-tuple input is one argument."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._op_handles: dict[str, Handle] = {}
        self._ignored_ops = set(_IGNORED_OPS)
        self._enable_warn_unsupported_ops = self._enable_warn_uncalled_mods = True
        self._warn_trace, self._ancestor_mode = "no_tracer_warning", "owner"
        self._bind(model, inputs)

    def _bind(self, model: nn.Module, inputs: Any) -> None:
        self._model, self._inputs = model, inputs
        arguments = Arguments(inputs if isinstance(inputs, tuple) else (inputs,), {})
        self._source = ModelSource(model=model, inputs=arguments, engine="jit")
        self._counted: _Statistics | None = None

    @property
    def _stats(self) -> _Statistics | None:
        return self._counted

    @_stats.setter
    def _stats(self, value: _Statistics | None) -> None:
        """Code written for fvcore sets this to None to have the model traced again."""
        self._counted, self._source.captured = value, None

    def total(self, module_name: str = "") -> int:
        return sum(self.by_operator(module_name).values())

    def by_operator(self, module_name: str = "") -> Counter[str]:
        return self._analyze().counts[self.canonical_module_name(module_name)]

    def by_module_and_operator(self) -> dict[str, Counter[str]]:
        return self._analyze().counts

    def by_module(self) -> Counter[str]:
        return Counter({name: sum(counts.values()) for name, counts in self._analyze().counts.items()})

    def unsupported_ops(self, module_name: str = "") -> Counter[str]:
        if self._counted is None:
            raise RuntimeError("Analysis results should be computed before calling unsupported_ops()")
        return self._counted.unsupported_ops[self.canonical_module_name(module_name)]

    def uncalled_modules(self) -> set[str]:
        return self._analyze().uncalled_mods

    def canonical_module_name(self, name: str) -> str:
        if not isinstance(name, str):
            raise AssertionError("Module name must be a string.")
        graph = self._source.captured
        if graph is not None and name in graph.aliases:
            return graph.modules[graph.aliases[name]].name
        if name not in self._source.modules():
            raise KeyError("Requested module name is not among the descendants of the analyzed model.")
        return self._source.name_of(self._source.modules()[name])

    def set_op_handle(self: T, *args: Any, **kwargs: Handle | None) -> T:
        """Takes `name, handle, ...` or keywords. None in place of a handle ignores the op."""
        if len(args) % 2:
            raise TypeError("set_op_handle should be called with pairs of names and handles!")
        for name, handle in (*kwargs.items(), *zip(args[::2], args[1::2])):
            if handle is None:
                self._op_handles.pop(name, None)
                self._ignored_ops.add(name)
            else:
                self._op_handles[name] = handle
        self._counted = None
        return self

    def clear_op_handles(self: T) -> T:
        self._op_handles, self._ignored_ops, self._counted = {}, set(_IGNORED_OPS), None
        return self

    def copy(self: T, new_model: nn.Module | None = None, new_inputs: Any = None) -> T:
        twin = copy.copy(self)
        twin._op_handles, twin._ignored_ops = dict(self._op_handles), set(self._ignored_ops)
        twin._bind(
            self._model if new_model is None else new_model,
            self._inputs if new_inputs is None else new_inputs,
        )
        return twin

    def tracer_warnings(self: T, mode: str) -> T:
        if mode not in TRACER_WARNINGS:
            raise ValueError(f"Unrecognized tracer warning mode {mode}.")
        self._warn_trace = mode
        return self

    def ancestor_mode(self: T, mode: str) -> T:
        if mode not in ANCESTOR_MODES:
            raise ValueError(f"Unrecognized ancestor mode: {mode}")
        if mode != self._ancestor_mode:
            self._ancestor_mode, self._counted = mode, None
        return self

    def unsupported_ops_warnings(self: T, enabled: bool) -> T:
        self._enable_warn_unsupported_ops = enabled
        return self

    def uncalled_modules_warnings(self: T, enabled: bool) -> T:
        self._enable_warn_uncalled_mods = enabled
        return self

    def _graph(self) -> Graph:
        try:
            with _attention_unfused():
                return self._source.graph(False, self._warn_trace)
        except ModelError as error:
            failure = error.__cause__ or error
        raise failure  # the model's own exception, as under fvcore

    def _count(self, op: Op) -> dict[str, Any]:
        result = self._op_handles[op.name](Inputs(op.call), list(op.call.outputs))
        counts: Any = {op.name.partition("::")[2]: result} if isinstance(result, Number) else result
        for count in counts.values():
            if not isinstance(count, (int, float, np.int64)):
                raise ValueError(
                    f"Invalid type {type(count)} for the flop count! "
                    "Please use a wider type to avoid overflow."
                )
        return {label: count for label, count in counts.items() if count > 0}

    def _analyze(self) -> _Statistics:
        if self._counted is None:
            self._counted = self._statistics(self._graph())
            self._log(self._counted)
        return self._counted

    def _statistics(self, graph: Graph) -> _Statistics:
        counted, skipped = [], []
        for op in graph.ops:
            if op.name in self._op_handles:
                counted.append((op.scope, self._count(op)))
            elif op.name not in self._ignored_ops and op.name not in _NEVER_TRACED:
                skipped.append((op.scope, {op.name: 1}))
        counts, unsupported = (
            {
                module.name: Counter(each)
                for module, each in zip(graph.modules, add_up(graph, items, self._ancestor_mode))
            }
            for items in (counted, skipped)
        )
        # As in fvcore, a module that ran no op at all counts as uncalled.
        scopes = {op.scope for op in walk(graph.ops)}
        seen = {
            module
            for scope in scopes
            for mode in ("caller", self._ancestor_mode)
            for module in graph.ancestors(scope, mode)
        }
        return _Statistics(
            counts, unsupported, {each.name for i, each in enumerate(graph.modules) if i not in seen}
        )

    def _log(self, statistics: _Statistics) -> None:
        for name, count in (
            statistics.unsupported_ops[""].items() if self._enable_warn_unsupported_ops else ()
        ):
            _logger.warning(f"Unsupported operator {name} encountered {count} time(s)")
        if self._enable_warn_uncalled_mods and statistics.uncalled_mods:
            modules, no_ops = self._source.modules(), (nn.Module.forward, nn.Identity.forward)
            uncalled = sorted(
                name for name in statistics.uncalled_mods if type(modules[name]).forward not in no_ops
            )
            if uncalled:
                _logger.warning(_UNCALLED + ", ".join(uncalled))


def _scaled_by_operator(
    analysis: JitModelAnalysis, handles: dict[str, Handle] | None, unit: float
) -> tuple[defaultdict[str, float], Counter[str]]:
    counts = analysis.set_op_handle(**handles or {}).by_operator()
    return defaultdict(
        float, {name: count / unit for name, count in counts.items()}
    ), analysis.unsupported_ops()
