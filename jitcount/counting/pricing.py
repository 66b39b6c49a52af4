"""Runs handles over a graph, and adds their counts up the module tree."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, get_args

from msgspec import Struct

from jitcount.counting.settings import Settings
from jitcount.errors import BrokenRuleWarning, JitcountError, module_label, warn
from jitcount.graph import UNSEEN_KERNEL, Call, Graph, Inputs, Number, Op, Phase
from jitcount.handles import metric_named
from jitcount.handles.ignored import IGNORED_OPS

_LABELS = {"aten::_convolution": "conv", "aten::convolution": "conv", "aten::_convolution_mode": "conv"}


class HandleError(JitcountError, ValueError):
    """A handle raised, or returned something that is no count."""


class UnsupportedOpError(JitcountError):
    """Under `strict`, a number would have been incomplete."""


class SavedCounts(dict[Op, dict[str, Number]]):
    """Stands in for a custom handle in a loaded analysis: what it returned for each op."""


class Entry(Struct, gc=False):
    """One priced op."""

    op: Op
    operator: str  # the name that the user knows it by: that of the traced op around a kernel
    counts: Mapping[str, Number]
    unsupported: int = 0  # how many of its calls had no rule


def short_name(operator: str) -> str:
    """`aten::linear` is `linear`; a name that says little without its namespace keeps it."""
    if operator.startswith("torch."):
        return operator.rpartition(".")[2]
    namespace, _, name = operator.partition("::")
    return name if namespace in ("aten", "prim") else operator


def call_handle(graph: Graph, op: Op, handle: Any) -> dict[str, Number]:
    if isinstance(handle, SavedCounts):
        return handle.get(op, {})
    title = getattr(handle, "__qualname__", None) or repr(handle)
    where = f"the handle {title} for {op.name} in {module_label(graph.module_of(op).name)}"
    try:
        result = handle(Inputs(op.call, op.synapse), list(op.call.outputs))
    except Exception as error:
        raise HandleError(f"{where} raised {type(error).__name__}: {error}") from error
    counts, own_label = {}, short_name(op.name).rpartition("::")[2]
    for label, count in result.items() if isinstance(result, Mapping) else [(own_label, result)]:
        number = count.item() if getattr(count, "shape", None) == () else count
        usable = isinstance(number, Real) and not isinstance(number, bool) and 0 <= float(number) < math.inf
        if not usable or not isinstance(label, str):
            raise HandleError(
                f"{where} returned {result!r}; it must return a finite number that is not negative, "
                "or a mapping of names to such numbers"
            )
        if number:
            counts[label] = int(number) if number == int(number) else float(number)
    return counts


def ignored_scopes(graph: Graph, settings: Settings) -> set[int]:
    """The scopes that are inside a call of an ignored module, or of one that only such modules own."""
    if not settings.ignored_modules and not settings.ignored_classes:
        return set()
    chosen = {graph.aliases[name] for name in settings.ignored_modules if name in graph.aliases}
    chosen |= {
        i for i, each in enumerate(graph.modules) if settings.ignored_classes.intersection(each.classes)
    }
    kept, pending = set(), [0]
    while pending:
        index = pending.pop()
        if index not in chosen and index not in kept:
            kept.add(index)
            pending += graph.modules[index].children
    ignored: set[int] = set()
    for index, scope in enumerate(graph.scopes):
        if scope.module not in kept or scope.caller in ignored:
            ignored.add(index)
    return ignored


def is_free(op: Op) -> bool:
    schema = op.call.schema
    return "view" in schema.tags or schema.name in IGNORED_OPS


def counted_kernels(graph: Graph, settings: Settings) -> Iterator[Op]:
    """The kernels that are left once ignored ops and modules are taken out."""
    skipped = ignored_scopes(graph, settings)

    def visit(ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            if op.scope not in skipped and op.name not in settings.ignored_ops:
                if op.children is not None:
                    yield from visit(op.children)
                elif not is_free(op):
                    yield op

    return visit(graph.ops)


class Pricer:
    """An op with a handle is counted by the handle, and one without by its kernels."""

    def __init__(self, graph: Graph, settings: Settings, metric: str) -> None:
        self._graph, self._metric = graph, metric
        self._handles = settings.handles.get(metric, {})
        self._ignored = settings.ignored_ops
        self._skipped = ignored_scopes(graph, settings)
        self._find = (lambda schema: None) if metric in settings.without_rules else metric_named(metric).find
        self._known: dict[Call, int | None] = {}

    def price(self, ops: Iterable[Op], parent: str | None = None, function: str = "") -> Iterator[Entry]:
        for op in ops:
            name = op.call.schema.name
            if op.scope in self._skipped or name in self._ignored:
                continue
            if op.totals is not None:
                if self._handles.get(name, True) is not None:
                    counts = op.totals.counts.get(self._metric, {})
                    yield Entry(op, name, counts, op.totals.unsupported.get(self._metric, 0))
            elif name in self._handles:
                if self._handles[name] is not None:
                    yield Entry(op, name, call_handle(self._graph, op, self._handles[name]))
            elif op.children is not None:
                if name.startswith("prim::"):
                    yield from self.price(op.children, None, name)
                else:
                    yield from self.price(op.children, name, function)
            elif not is_free(op):
                count = self._by_rule(op)
                if count is None:
                    yield Entry(op, function if function and name == UNSEEN_KERNEL else name, {}, 1)
                else:
                    operator = parent or name
                    yield Entry(
                        op, operator, {_LABELS.get(operator) or short_name(operator): count} if count else {}
                    )

    def _by_rule(self, op: Op) -> int | None:
        call = op.call
        if op.synapse is None and call in self._known:
            return self._known[call]
        schema = call.schema
        rule = self._find(schema)
        try:
            count = None if rule is None else rule(Inputs(call, op.synapse), call.outputs)
        except Exception as error:
            warn(f"jitcount's {self._metric} rule for {schema.name} raised {error!r}", BrokenRuleWarning)
            count = None
        self._known[call] = count
        return count


def add_up(
    graph: Graph, items: Iterable[tuple[int, Mapping[str, Number]]], mode: str
) -> list[dict[str, Any]]:
    """Labelled amounts by scope become labelled totals by module."""
    by_scope: dict[int, dict[str, Number]] = {}
    for scope, counts in items:
        if counts:
            own = by_scope.setdefault(scope, {})
            for label, count in counts.items():
                own[label] = own.get(label, 0) + count
    by_module: list[dict[str, Any]] = [{} for _ in graph.modules]
    for scope, own in by_scope.items():
        for module in graph.ancestors(scope, mode):
            totals = by_module[module]
            for label, count in own.items():
                totals[label] = totals.get(label, 0) + count
    return by_module


class Counts:
    """One metric over one graph."""

    def __init__(self, graph: Graph, entries: Iterable[Entry]) -> None:
        self.graph = graph
        self.entries = list(entries)
        self.missing = [entry for entry in self.entries if entry.unsupported]
        self._totals: dict[str, list[dict[str, Any]]] = {}
        self._unsupported: dict[str, list[dict[str, Any]]] = {}

    def totals(self, mode: str) -> list[dict[str, Any]]:
        if mode not in self._totals:
            self._totals[mode] = add_up(
                self.graph, ((each.op.scope, each.counts) for each in self.entries), mode
            )
        return self._totals[mode]

    def by_name(self, mode: str) -> dict[str, Any]:
        return {
            module.name: sum(each.values()) for module, each in zip(self.graph.modules, self.totals(mode))
        }

    def unsupported(self, mode: str) -> list[dict[str, Any]]:
        if mode not in self._unsupported:
            items = ((each.op.scope, {each.operator: each.unsupported}) for each in self.missing)
            self._unsupported[mode] = add_up(self.graph, items, mode)
        return self._unsupported[mode]

    def within(self, module: str, mode: str) -> list[Entry]:
        index = self.graph.module_index(module)
        scopes = {
            scope for scope in range(len(self.graph.scopes)) if index in self.graph.ancestors(scope, mode)
        }
        return [entry for entry in self.entries if entry.op.scope in scopes]

    def by_phase(self, module: str, mode: str) -> dict[str, Any]:
        phases: dict[str, Any] = dict.fromkeys(get_args(Phase), 0)
        for entry in self.within(module, mode):
            phases[entry.op.phase] += sum(entry.counts.values())
        return phases

    def describe_missing(self) -> str:
        """Each unsupported op, how often it ran, and where first."""
        calls: Counter[str] = Counter()
        places: dict[str, dict[str, None]] = {}
        for entry in self.missing:
            calls[entry.operator] += entry.unsupported
            places.setdefault(entry.operator, {})[self.graph.module_of(entry.op).name] = None
        parts = []
        for operator, count in calls.items():
            first, *others = places[operator]
            where = module_label(first) + f" and {len(others)} more" * bool(others)
            parts.append(f"{operator} ({count} {'call' if count == 1 else 'calls'} in {where})")
        return "; ".join(parts)


def uncalled(graph: Graph, settings: Settings) -> set[str]:
    called = {scope.module for scope in graph.scopes}
    if settings.ancestor_mode == "owner":
        called = {owner for module in called for owner in graph.owners(module)}
    return {each.name for index, each in enumerate(graph.modules) if each.watched and index not in called}
