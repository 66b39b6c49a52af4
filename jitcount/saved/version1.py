"""Version 1 of the file format: flat tables that refer to each other by index.

It is released, so nothing here may change: not a name, a default or the order of the fields. It imports
nothing of jitcount, which leaves the model in memory free to change. docs/file-format.md describes it.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

Index = Annotated[int, Meta(ge=0)]
Counts = dict[str, int | float]  # by label


class Run(Struct, forbid_unknown_fields=True):
    engine: Literal["jit", "dispatch"] = "dispatch"
    recorded: bool = False
    weightless: bool = False
    activity: bool = False
    totals_only: bool = False
    inputs: str = ""
    random_inputs: bool = False
    held: dict[str, int] = field(default_factory=dict)
    notes: list[str] = []
    gaps: list[str] = []
    versions: dict[str, str] = field(default_factory=dict)  # in a cache's entry, with its "cache_key"


class Settings(Struct, forbid_unknown_fields=True):
    metric: str = "flops"
    ancestor_mode: Literal["owner", "caller"] = "owner"
    strict: bool = False
    ignored_ops: frozenset[str] = frozenset()
    ignored_modules: frozenset[str] = frozenset()
    ignored_classes: frozenset[str] = frozenset()
    without_rules: frozenset[str] = frozenset()
    warn_unsupported: bool = True
    warn_uncalled: bool = True
    tracer_warnings: Literal["all", "no_tracer_warning", "none"] = "no_tracer_warning"
    handles: dict[str, dict[str, None]] = field(default_factory=dict)  # by metric: the ops that it ignores


class Module(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    classes: tuple[str, ...]
    parent: int = -1
    children: list[int] = []
    parameters: list[int] = []
    training: bool = False
    watched: bool = True


class Scope(Struct, array_like=True, gc=False):
    module: int
    caller: int


class Schema(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[int, ...] = ()
    outs: tuple[int, ...] = ()
    tags: frozenset[str] | UnsetType = UNSET


class Value(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    kind: Literal["tensor", "constant", "list", "opaque"]
    shape: tuple[int, ...] | None = None
    dtype_name: str = ""
    itemsize: int = 0
    strides: tuple[int, ...] | None = None
    literal: bool | int | float | str | None = None
    items: tuple[Value, ...] = ()
    stored: tuple[int, int] | None = None
    name: str = ""


class Call(Struct, array_like=True, gc=False):
    schema: Index
    inputs: list[Index]
    outputs: list[Index]


class Storage(Struct, array_like=True, gc=False):
    nbytes: Index
    role: Literal["parameter", "buffer", "input", "activation", "gradient", "optimizer"]
    born: Index | None
    freed: Index | None


class Spikes(Struct, array_like=True):
    count: int
    elements: int
    rows: list[int]
    patches: list[int]


class Activity(Struct, omit_defaults=True, forbid_unknown_fields=True):
    spiking: bool
    synops: int = 0
    spikes: Spikes | None = None
    ternary: bool = False
    effective: int | None = None


class Synapse(Struct, omit_defaults=True, forbid_unknown_fields=True):
    weight: int | None = None
    identity: tuple[int, int] | UnsetType = UNSET
    activity: Activity | None = None


class Folded(Struct, forbid_unknown_fields=True):
    counts: dict[str, Counts] = field(default_factory=dict)
    unsupported: dict[str, int] = field(default_factory=dict)


class Op(Struct, omit_defaults=True, forbid_unknown_fields=True):
    call: Index
    scope: Index
    parent: Index | None = None  # an earlier op of the upper level
    kernel: bool = True
    phase: Literal["forward", "backward", "recompute", "optimizer"] = "forward"
    reads: list[Index] = []
    offsets: list[Index] = []
    writes: list[Index] = []
    synapse: Synapse | None = None
    folded: Folded | None = None


class TensorRef(Struct, array_like=True):
    key: int | str
    storage: Index
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]


class ModuleCall(Struct, array_like=True):
    scope: Index
    start: Index
    stop: Index
    arguments: list[TensorRef]
    outputs: list[TensorRef]


class Document(Struct, forbid_unknown_fields=True):
    format: str
    version: int
    run: Run
    settings: Settings
    # By metric and operator: each op's index, and what the custom handle returned for it.
    handle_counts: dict[str, dict[str, list[tuple[Index, Counts]]]]
    modules: list[Module]
    aliases: dict[str, Index]
    parameters: list[Index]
    scopes: list[Scope]
    schemas: list[Schema]
    values: list[Value]
    calls: list[Call]
    storages: list[Storage]
    ops: list[Op]
    module_calls: list[ModuleCall]
