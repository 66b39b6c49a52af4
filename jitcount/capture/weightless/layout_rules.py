"""Formulas for the layouts of costly kernels whose arguments do not shrink to miniatures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jitcount.capture.base.describe import Layout
from jitcount.capture.base.facts import KernelFacts
from jitcount.capture.weightless.placeholders import placeholder, real_device
from jitcount.capture.weightless.trials import Prediction
from jitcount.graph import Call, Inputs
from jitcount.handles.contractions import convolved_side
from jitcount.handles.registry import names

_FUSED_TRANSFORMER_LAYERS = names("_native_multi_head_attention _transformer_encoder_layer_fwd")
_GROUPED_ROW_ALIGNMENT = 16  # bytes; rows of other lengths are padded
_HEIGHT_DIM = 2


def from_rule(name: str, facts: KernelFacts) -> Prediction | None:
    """The prediction for a call of the operator of this name, or None if no formula covers it."""
    args, _kwargs = facts.template
    if name == "aten::convolution":
        return _convolution(*args)
    if name == "aten::_grouped_mm":
        return _grouped_product(facts, rows=args[0], experts=args[1])
    if name in _FUSED_TRANSFORMER_LAYERS:
        return _fused_transformer_layer(facts, input=args[0])
    return None


def _convolution(input: Layout, weight: Layout, bias: Layout | None, *settings: Any) -> Layout:
    """The shape follows from the settings, and torch says which memory format its backend would choose."""
    device = real_device(input.device)
    for parameter in (weight, bias):
        if parameter is not None and (
            parameter.dtype != input.dtype or real_device(parameter.device) != device
        ):
            raise ValueError(f"input ({input.dtype}) and weight ({weight.dtype}) differ in dtype or device")

    def stand_in(layout: Layout) -> Tensor:
        return placeholder(layout._replace(device=device))

    input_tensor, weight_tensor = stand_in(input), stand_in(weight)
    bias_tensor = None if bias is None else stand_in(bias)
    backend = torch._C._select_conv_backend(input_tensor, weight_tensor, bias_tensor, *settings)
    shape = _convolved_shape(input, weight, *settings)

    # torch runs a 1-D convolution as a 2-D one of height 1, on a contiguous input.
    is_1d = len(weight.shape) == 3
    if is_1d:
        input_tensor = stand_in(Layout.of(input.empty("meta").contiguous())).unsqueeze(_HEIGHT_DIM)
        weight_tensor = weight_tensor.unsqueeze(_HEIGHT_DIM)
        shape.insert(_HEIGHT_DIM, 1)
    memory_format = torch._C._conv_determine_backend_memory_format(input_tensor, weight_tensor, backend)
    output = torch.empty(shape, dtype=input.dtype, device="meta", memory_format=memory_format)
    if is_1d:
        output = output.squeeze(_HEIGHT_DIM)
    return Layout.of(output)._replace(device=device)


def _convolved_shape(
    input: Layout,
    weight: Layout,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    transposed: bool,
    output_paddings: list[int],
    groups: int,
) -> list[int]:
    batch, _channels, *input_sides = input.shape
    output_channels = weight.shape[1] * groups if transposed else weight.shape[0]
    shape = [batch, output_channels]
    for axis, (side, taps) in enumerate(zip(input_sides, weight.shape[2:])):
        # A setting with a single entry applies to every axis.
        stride, padding, dilation, output_padding = (
            each[axis % len(each)] for each in (strides, paddings, dilations, output_paddings)
        )
        shape.append(convolved_side(side, taps, stride, padding, dilation, output_padding, transposed))
    return shape


def _grouped_product(facts: KernelFacts, rows: Layout, experts: Layout) -> Layout | None:
    """Rows routed to experts. The meta kernel takes only half precision, and a trial would be large."""
    if len(rows.shape) != 2 or len(experts.shape) != 3:
        return None
    row_count, row_features = rows.shape
    _expert_count, in_features, out_features = experts.shape
    out_dtype = facts.inputs[-1].value
    if row_features != in_features or rows.dtype != experts.dtype or out_dtype is not None:
        return None
    if out_features * rows.dtype.itemsize % _GROUPED_ROW_ALIGNMENT != 0:
        return None
    return Layout((row_count, out_features), (out_features, 1), rows.dtype, real_device(rows.device))


def _fused_transformer_layer(facts: KernelFacts, input: Layout) -> Layout | tuple[Layout, None] | None:
    """The usual case, in which the result is laid out like the input."""
    arguments = Inputs(Call(facts.schema, facts.inputs, ()))
    if 0 in input.shape or input.strides != torch.empty(input.shape, device="meta").stride():
        return None
    if input.shape[-1] != arguments["embed_dim"].value or arguments["qkv_weight"].dtype != input.dtype:
        return None
    if arguments["mask"].kind == "tensor" or arguments.get("need_weights").value:
        return None
    output = input._replace(device=real_device(input.device))
    if facts.schema.name == "aten::_native_multi_head_attention":
        return output, None  # no attention weights
    return output
