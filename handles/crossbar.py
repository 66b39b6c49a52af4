"""The `crossbar` metric: how a weight layer lies on crossbars, and the PE cycles that it takes."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from jitcount.display.text import Unit
from jitcount.graph import Inputs, Schema
from jitcount.handles.contractions import CONVOLUTIONS, FACTORS
from jitcount.handles.macs import contractions_only
from jitcount.handles.registry import Metric, Outputs, Rule

DEFAULT_SIZE = 64


class Layer(NamedTuple):
    """A weight layer as a grouped convolution; channels are those of one group."""

    groups: int
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    sites: int
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def input_tiles(self, size: int) -> int:
        return -(-self.in_channels // size)

    def output_tiles(self, size: int) -> int:
        return -(-self.out_channels // size)

    def pe_cycles(self, size: int) -> int:
        return self.groups * self.input_tiles(size) * self.output_tiles(size) * self.sites


def map_layer(inputs: Inputs, outputs: Outputs) -> Layer | str:
    """The layer that a contraction runs, or what keeps it off a crossbar."""
    name, out = inputs.schema.name, outputs[0].dims
    if name in CONVOLUTIONS:
        if inputs["transposed"].value:
            return "a transposed convolution"
        weight, groups = inputs["weight"].dims, inputs["groups"].value
        sites = out[0] * prod(out[2:])
        return Layer(groups, weight[1], weight[0] // groups, weight[2:], sites, inputs[0].dims, out)
    if name not in FACTORS or inputs.synapse is None:
        return f"the kernel {name}"
    if inputs.synapse.weight is None:
        return "a product of two activations"
    left, right = FACTORS[name]
    on_right = inputs.synapse.weight == right
    weights, source = (inputs[right], inputs[left]) if on_right else (inputs[left], inputs[right])
    inner = inputs[left].dims[-1]
    # A batch of distinct matrices is a grouped layer; a broadcast one is the same layer again.
    batch = weights.dims[0] if len(weights.dims) == 3 else 1
    groups = batch if batch > 1 and weights.strides and weights.strides[0] else 1
    out_channels = prod(weights.dims) // max(batch * inner, 1)
    sites = prod(source.dims) // max(groups * inner, 1)
    return Layer(groups, inner, out_channels, (1, 1), sites, source.dims, out)


def _count(inputs: Inputs, outputs: Outputs) -> int | None:
    layer = map_layer(inputs, outputs)
    return None if isinstance(layer, str) else layer.pe_cycles(DEFAULT_SIZE)


def find(schema: Schema) -> Rule | None:
    return contractions_only(schema, _count)


CROSSBAR = Metric("crossbar", "PE cycles", Unit("PE cycles"), find)
