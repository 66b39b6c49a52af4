"""Scatters: what each one touches, which `memory` needs too, and the FLOPs of those that accumulate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from jitcount.graph import Inputs
from jitcount.handles.arithmetic import ARITHMETIC, is_integral
from jitcount.handles.registry import Outputs, family, names
from jitcount.values import Value


def _one_for_each_index(inputs: Inputs) -> int:
    return inputs["index"].numel


def _one_for_each_source_element(inputs: Inputs) -> int:
    return inputs["source"].numel


def _one_slice_for_each_index(inputs: Inputs) -> int:
    target = inputs[0]
    slices = target.dims[inputs["dim"].value] if target.dims else 1
    slice_elements = prod(target.dims) // max(slices, 1)
    return inputs["index"].numel * slice_elements


def _broadcast_elements(tensors: Sequence[Value]) -> int:
    elements = 1
    for sizes in zip_longest(*(reversed(tensor.dims) for tensor in tensors), fillvalue=1):
        if 0 in sizes:
            return 0
        elements *= max(sizes)
    return elements


def _selected_by_indices(inputs: Inputs) -> int:
    """The elements of `target[indices]`, where an index of None takes a whole dimension."""
    target, indices = inputs[0], inputs["indices"].items
    by_dim = {dim: index for dim, index in enumerate(indices) if index.kind == "tensor"}
    if any(index.dtype_name in ("bool", "uint8") for index in by_dim.values()):
        return inputs["values"].numel  # how many a mask selects is data
    whole_dims = [size for dim, size in enumerate(target.dims) if dim not in by_dim]
    return _broadcast_elements(list(by_dim.values())) * prod(whole_dims)


class _Scatter(NamedTuple):
    touched_elements: Callable[[Inputs], int]
    always_adds: bool = False  # the others accumulate only if an argument says so


_SCATTERS = {
    **dict.fromkeys(names("index_put _index_put_impl _unsafe_index_put"), _Scatter(_selected_by_indices)),
    **dict.fromkeys(names("put index_copy index_reduce"), _Scatter(_one_for_each_source_element)),
    **dict.fromkeys(names("scatter scatter_reduce"), _Scatter(_one_for_each_index)),
    "aten::index_add": _Scatter(_one_for_each_source_element, always_adds=True),
    "aten::scatter_add": _Scatter(_one_for_each_index, always_adds=True),
    "aten::index_fill": _Scatter(_one_slice_for_each_index),
}
SCATTERS = frozenset(_SCATTERS)


def accumulates(inputs: Inputs) -> bool:
    """Whether a scatter combines with what its target held."""
    scatter = _SCATTERS[family(inputs.schema.name)]
    return scatter.always_adds or bool(inputs.get("accumulate", "reduce").value)


def touched_elements(inputs: Inputs) -> int:
    """How many elements a scatter writes. For a boolean mask, how many values it was given."""
    return _SCATTERS[family(inputs.schema.name)].touched_elements(inputs)


@ARITHMETIC.register(" ".join(SCATTERS))
def _scatter(inputs: Inputs, outputs: Outputs) -> int:
    if accumulates(inputs) and not is_integral(inputs[0]):
        return touched_elements(inputs)
    return 0
