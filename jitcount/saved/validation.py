"""Checks what types cannot: that a loaded graph is one that a capture could have made."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from jitcount.counting.settings import Settings
from jitcount.graph import Call, Graph, Inputs, Op, walk
from jitcount.handles import CUSTOM, METRICS
from jitcount.handles.crossbar import map_layer
from jitcount.saved.format import Document, Inconsistent
from jitcount.values import Value

MAX_DEPTH = 200  # of the module tree, and of ops within ops
_LARGEST = 2**100  # far above any count, and far below what overflows a float


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Inconsistent(problem)


def _in_range(numbers: Iterable[float]) -> bool:
    return all(0 <= number < _LARGEST for number in numbers)


def _check_depth(parents: Iterable[int | None], what: str) -> None:
    depths: list[int] = []
    for index, parent in enumerate(parents):
        _require(
            parent is None or 0 <= parent < index, f"{what} {index} has a dangling reference to its parent"
        )
        depths.append(0 if parent is None else depths[parent] + 1)
    _require(max(depths, default=0) <= MAX_DEPTH, f"its {what}s are nested more than {MAX_DEPTH} deep")


def _check_value(value: Value) -> None:
    _require((value.kind == "tensor") == (value.shape is not None), "a value's kind and shape disagree")
    sizes = (*value.dims, *(value.strides or ()), *(value.stored or ()), value.itemsize)
    _require(
        len(value.dims) <= 64 and _in_range((*sizes, prod(value.dims))), "a tensor has an impossible size"
    )
    _require(
        value.strides is None or len(value.strides) == len(value.dims),
        "a tensor's strides and shape disagree",
    )
    try:
        constant = value.value
    except ValueError:
        raise Inconsistent(f"the constant {value.literal!r} is no {value.dtype_name}") from None
    _require(not isinstance(constant, int) or abs(constant) < _LARGEST, "a constant has an impossible size")
    for item in value.items:
        _check_value(item)


def check_document(document: Document) -> None:
    modules, scopes = document.modules, document.scopes
    _require(modules and modules[0].name == "" and modules[0].parent == -1, "it has no root module")
    _require(scopes and (scopes[0].module, scopes[0].caller) == (0, -1), "it has no root scope")
    _check_depth([None, *(module.parent for module in modules[1:])], "module")
    _check_depth([op.parent for op in document.ops], "op")
    for index, scope in enumerate(scopes[1:], start=1):
        _require(
            0 <= scope.caller < index and 0 <= scope.module < len(modules),
            f"scope {index} has a dangling reference",
        )
    _require(max(document.aliases.values(), default=0) < len(modules), "an alias has a dangling reference")
    for index, module in enumerate(modules):
        where = f"module {module.name!r}"
        _require(document.aliases.get(module.name) == index, f"{where} is missing from the aliases")
        _require(all(0 <= each < len(modules) for each in module.children), f"{where} has a dangling child")
        _require(
            all(0 <= each < len(document.parameters) for each in module.parameters),
            f"{where} has a dangling parameter",
        )
    users = [*document.ops, *document.module_calls]
    _require(all(each.scope < len(scopes) for each in users), "an op has a dangling reference to its scope")  # type: ignore[attr-defined]
    for value in document.values:
        _check_value(value)
    for schema in document.schemas:
        positions = range(len(schema.arguments))
        _require(
            all(i in positions for i in schema.written + schema.outs),
            f"{schema.name} writes a dangling argument",
        )
    counts = [
        each for by_name in document.handle_counts.values() for rows in by_name.values() for _, each in rows
    ]
    for folded in filter(None, (op.folded for op in document.ops)):
        counts += [*folded.counts.values(), folded.unsupported]  # type: ignore[list-item]
    amounts = [
        *document.parameters,
        *document.run.held.values(),
        *(each.nbytes for each in document.storages),
    ]
    _require(
        _in_range([*amounts, *(count for each in counts for count in each.values())]), "a count is impossible"
    )


def check_graph(graph: Graph, settings: Settings) -> None:
    _require(settings.metric in (*METRICS, CUSTOM.name), f"its metric {settings.metric!r} is unknown")
    kernels, arities = graph.kernels, dict[Call, tuple[int, int]]()
    for index, op in enumerate(kernels):
        _require(
            (op.folded is not None) == graph.run.totals_only,
            f"kernel {index} and the run disagree about totals",
        )
        call = op.call
        if call not in arities:
            _require(
                len(call.inputs) == len(call.schema.arguments), f"a call of {op.name} does not fit its schema"
            )
            arities[call] = len(call.input_tensors()), len(call.output_tensors())
        fits = arities[call] == (len(op.reads), len(op.writes)) and len(op.offsets) == len(op.reads)
        _require(fits, f"kernel {index} ({op.name}) has not one storage for each tensor")
        for storage in (*op.reads, *op.writes):
            ends = len(kernels) if storage.freed is None else storage.freed
            _require(
                (storage.born or 0) <= ends <= len(kernels),
                f"kernel {index} uses a storage with an impossible life",
            )
        if op.synapse is not None:
            _check_synapse(op, index)
    for op in walk(graph.ops):
        _require(op.children is None or (op.folded is None and op.synapse is None), f"{op.name} is no kernel")
    for each in graph.module_calls:
        _require(
            each.start <= each.stop <= len(kernels), "a module call has a dangling reference to a kernel"
        )
        tensors = (*each.arguments, *each.outputs)
        _require(
            all(len(ref.shape) == len(ref.strides) for ref in tensors),
            "a tensor's strides and shape disagree",
        )


def _check_synapse(op: Op, index: int) -> None:
    activity = op.synapse.activity if op.synapse else None
    spikes = activity.spikes if activity else None
    try:
        layer = map_layer(Inputs(op.call, op.synapse), op.call.outputs)
        sized = isinstance(layer, str) or (layer.groups > 0 and _in_range([layer.pe_cycles(1)]))
    except (ArithmeticError, LookupError, TypeError):
        sized = False
    _require(sized, f"kernel {index} ({op.name}) has operands that do not fit it")
    if activity is not None:
        _require(
            _in_range([activity.synops, activity.effective or 0]), f"kernel {index} has impossible activity"
        )
    if spikes is not None and not isinstance(layer, str):
        lengths = (len(spikes.rows), len(spikes.patches)) == (
            layer.groups * layer.in_channels,
            layer.in_channels,
        )
        counts = [spikes.count, spikes.elements, *spikes.rows, *spikes.patches]
        _require(lengths and _in_range(counts), f"the activity of kernel {index} does not fit its layer")
