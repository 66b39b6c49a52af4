"""The `flops` metric. docs/counting.md has its prices as tables."""

from __future__ import annotations

from functools import cache

from jitcount.display.text import Unit
from jitcount.graph import Inputs, Schema
from jitcount.handles.arithmetic import ARITHMETIC
from jitcount.handles.contractions import CONTRACTIONS, contraction_size
from jitcount.handles.elementwise import elementwise_flops
from jitcount.handles.ignored import only_moves
from jitcount.handles.reductions import reduction_flops
from jitcount.handles.registry import Metric, Outputs, Rule, zero


def _contraction_flops(inputs: Inputs, outputs: Outputs) -> int | None:
    size = contraction_size(inputs, outputs)
    return None if size is None else 2 * size.macs + size.other_flops + size.scalings


@cache
def find_plain(schema: Schema) -> Rule | None:
    """The rule of a kernel that is known not to contract: by its name, or else by torch's tags."""
    if only_moves(schema):
        return zero
    if rule := ARITHMETIC.get(schema):
        return rule
    if "pointwise" in schema.tags:
        return elementwise_flops
    if "reduction" in schema.tags:
        return reduction_flops
    return None


def find(schema: Schema) -> Rule | None:
    return _contraction_flops if CONTRACTIONS.get(schema) else find_plain(schema)


FLOPS = Metric("flops", "FLOPs", Unit("FLOPs", takes_prefix=True), find, is_default=True)
