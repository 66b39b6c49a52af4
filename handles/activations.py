"""The `activations` metric: output elements of contractions."""

from __future__ import annotations

from jitcount.display.text import Unit
from jitcount.graph import Inputs, Schema
from jitcount.handles.contractions import contraction_size
from jitcount.handles.macs import contractions_only
from jitcount.handles.registry import Metric, Outputs, Rule


def _count(inputs: Inputs, outputs: Outputs) -> int | None:
    size = contraction_size(inputs, outputs)
    return None if size is None else size.activations


def find(schema: Schema) -> Rule | None:
    return contractions_only(schema, _count)


ACTIVATIONS = Metric("activations", "activations", Unit("activations"), find)
