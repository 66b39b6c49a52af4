"""The saved form of a graph, version 1: flat tables that refer to each other by index.

docs/file-format.md describes it. A released file must open for ever, so a change to these structs, or
to the ones from `graph` and `values` that they hold, needs a new version and a migration.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from jitcount.counting.pricing import SavedCounts, call_handle, ignored_scopes
from jitcount.counting.settings import Settings
from jitcount.errors import JitcountError
from jitcount.graph import (
    Call,
    Folded,
    Graph,
    Module,
    ModuleCall,
    Number,
    Op,
    Phase,
    Role,
    Run,
    Schema,
    Scope,
    Storage,
    Synapse,
    TensorRef,
    walk,
)
from jitcount.values import Value

FORMAT = "jitcount-report"
VERSION = 1

Index = Annotated[int, Meta(ge=0)]
T = TypeVar("T")


class Inconsistent(JitcountError):
    """The file's parts do not fit together."""


class SavedCall(Struct, array_like=True, gc=False):
    schema: Index
    inputs: list[Index]
    outputs: list[Index]


class SavedStorage(Struct, array_like=True, gc=False):
    nbytes: Index
    role: Role
    born: Index | None
    freed: Index | None


class SavedOp(Struct, omit_defaults=True, forbid_unknown_fields=True):
    call: Index
    scope: Index
    parent: Index | None = None  # an earlier op of the upper level
    kernel: bool = True
    phase: Phase = "forward"
    reads: list[Index] = []
    offsets: list[Index] = []
    writes: list[Index] = []
    synapse: Synapse | None = None
    folded: Folded | None = None


class SavedRef(Struct, array_like=True):
    key: int | str
    storage: Index
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]


class SavedModuleCall(Struct, array_like=True):
    scope: Index
    start: Index
    stop: Index
    arguments: list[SavedRef]
    outputs: list[SavedRef]


class Document(Struct, forbid_unknown_fields=True):
    format: str
    version: int
    run: Run
    settings: Settings  # its handles are only the ignored ops; the others are in handle_counts
    # By metric and operator: each op's index, and what the custom handle returned for it.
    handle_counts: dict[str, dict[str, list[tuple[Index, dict[str, Number]]]]]
    modules: list[Module]
    aliases: dict[str, Index]
    parameters: list[Index]
    scopes: list[Scope]
    schemas: list[Schema]
    values: list[Value]
    calls: list[SavedCall]
    storages: list[SavedStorage]
    ops: list[SavedOp]
    module_calls: list[SavedModuleCall]


class _Numbering(Generic[T]):
    """Gives each distinct item the next index."""

    def __init__(
        self, convert: Callable[[Any], T], key: Callable[[Any], Hashable] = lambda item: item
    ) -> None:
        self.items: list[T] = []
        self._convert, self._key = convert, key
        self._indices: dict[Hashable, int] = {}

    def __call__(self, item: Any) -> int:
        key = self._key(item)
        if key not in self._indices:
            self._indices[key] = len(self.items)
            self.items.append(self._convert(item))
        return self._indices[key]


def to_document(graph: Graph, settings: Settings) -> Document:
    schemas: _Numbering[Schema] = _Numbering(lambda schema: schema)
    # By their JSON, since the constants 1, 1.0 and True are equal in Python.
    values: _Numbering[Value] = _Numbering(lambda value: value, msgspec.json.encode)
    storages = _Numbering(lambda each: SavedStorage(each.nbytes, each.role, each.born, each.freed))
    calls = _Numbering(
        lambda call: SavedCall(
            schemas(call.schema), list(map(values, call.inputs)), list(map(values, call.outputs))
        )
    )
    ops = list(walk(graph.ops))
    parents = {child: index for index, op in enumerate(ops) for child in op.children or ()}
    saved_ops = [
        SavedOp(
            calls(op.call),
            op.scope,
            parents.get(op),
            op.children is None,
            op.phase,
            list(map(storages, op.reads)),
            list(op.offsets),
            list(map(storages, op.writes)),
            op.synapse,
            op.folded,
        )
        for op in ops
    ]

    def refs(tensors: Sequence[TensorRef]) -> list[SavedRef]:
        return [
            SavedRef(each.key, storages(each.storage), each.offset, each.shape, each.strides)
            for each in tensors
        ]

    module_calls = [
        SavedModuleCall(each.scope, each.start, each.stop, refs(each.arguments), refs(each.outputs))
        for each in graph.module_calls
    ]
    plain, skipped = settings.copy(), ignored_scopes(graph, settings)
    handle_counts: dict[str, dict[str, Any]] = {}
    for metric, handles in settings.handles.items():
        plain.handles[metric] = {name: None for name, handle in handles.items() if handle is None}
        counts = handle_counts[metric] = {name: [] for name in handles if name not in plain.handles[metric]}
        for index, op in enumerate(ops):
            if (
                op.name in counts
                and op.scope not in skipped
                and op.name not in settings.ignored_ops
                and not op.folded
            ):
                counts[op.name].append((index, call_handle(graph, op, handles[op.name])))
    return Document(
        FORMAT,
        VERSION,
        graph.run,
        plain,
        handle_counts,
        graph.modules,
        graph.aliases,
        graph.parameters,
        graph.scopes,
        schemas.items,
        values.items,
        calls.items,
        storages.items,
        saved_ops,
        module_calls,
    )


def _at(table: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(table):
        raise Inconsistent(f"a dangling reference to {what} {index}; there are {len(table)}")
    return table[index]


def from_document(document: Document) -> tuple[Graph, Settings]:
    storages = [Storage(each.nbytes, each.role, each.born, each.freed) for each in document.storages]
    calls = [
        Call(
            _at(document.schemas, each.schema, "schema"),
            *(tuple(_at(document.values, i, "value") for i in part) for part in (each.inputs, each.outputs)),
        )
        for each in document.calls
    ]
    ops: list[Op] = []
    top: list[Op] = []
    for saved in document.ops:
        reads, writes = ([_at(storages, i, "storage") for i in part] for part in (saved.reads, saved.writes))
        op = Op(_at(calls, saved.call, "call"), saved.scope, saved.phase, reads, saved.offsets, writes)
        op.children, op.synapse, op.folded = None if saved.kernel else [], saved.synapse, saved.folded
        siblings = top if saved.parent is None else _at(ops, saved.parent, "earlier op").children
        if siblings is None:
            raise Inconsistent(f"op {len(ops)} has a kernel for its parent")
        siblings.append(op)
        ops.append(op)

    def refs(saved: list[SavedRef]) -> list[TensorRef]:
        return [
            TensorRef(r.key, _at(storages, r.storage, "storage"), r.offset, r.shape, r.strides) for r in saved
        ]

    module_calls = [
        ModuleCall(each.scope, each.start, each.stop, refs(each.arguments), refs(each.outputs))
        for each in document.module_calls
    ]
    settings = document.settings
    if any(handle is not None for handles in settings.handles.values() for handle in handles.values()):
        raise Inconsistent("settings.handles may hold only null")
    for metric, by_name in document.handle_counts.items():
        for name, counts in by_name.items():
            saved_counts = SavedCounts({_at(ops, index, "op"): each for index, each in counts})
            settings.handles.setdefault(metric, {})[name] = saved_counts
    graph = Graph(
        document.modules,
        document.aliases,
        document.parameters,
        document.scopes,
        top,
        module_calls,
        document.run,
    )
    return graph, settings
