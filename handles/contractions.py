"""The size of every kernel that contracts. `macs`, `flops` and `activations` all read it."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from jitcount.graph import Inputs
from jitcount.handles.registry import Outputs, RuleTable, given
from jitcount.values import Value

# FLOPs an element, shared by the fused kernels here and the plain ones in flops.py.
SOFTMAX, SOFTMAX_BACKWARD, NORMALISE = 5, 4, 5


# The arguments that hold the two factors of each plain product.
FACTORS = {
    f"aten::{name}{suffix}": factors
    for factors, operators in {
        (0, 1): "mm bmm mv dot _int_mm",
        (1, 2): "addmm baddbmm addmv _addmm_activation",
    }.items()
    for name in operators.split()
    for suffix in ("", "_")
}
CONVOLUTIONS = ("aten::convolution", "aten::_convolution")


class Contraction(NamedTuple):
    macs: int
    activations: int
    other_flops: int = 0  # bias, softmax, gates and whatever else the kernel fuses


CONTRACTIONS: RuleTable[Callable[[Inputs, Outputs], Contraction | None]] = RuleTable()
register = CONTRACTIONS.register


def contraction_size(inputs: Inputs, outputs: Outputs) -> Contraction | None:
    rule = CONTRACTIONS.get(inputs.schema)
    return None if rule is None else rule(inputs, outputs)


def _product(left: Value, right: Value, out: Value) -> int:
    """MACs of a matrix product. A sparse or ragged operand costs what it stores."""
    if left.stored is not None:
        return left.numel * (right.dims[-1] if len(right.dims) > 1 else 1)
    if right.stored is not None:
        return right.numel * left.dims[-2]
    return out.numel * left.dims[-1]


def _epilogue(inputs: Inputs, *packed: Value) -> int:
    """FLOPs an output element: bias, scales, and what the kernel's name says that it fuses."""
    bias = given(inputs.get("bias")) or any(len(tensor.dims) == 1 for tensor in packed[1:2])
    scales = [inputs.get(name) for name in ("scale_a", "scale_b", "scales", "scale")]
    fused = {"relu", "tanh", "add"} & set(inputs.schema.name.partition("::")[2].split("_"))
    return bias + sum(scale.numel > 0 for scale in scales) + len(fused)


@register("mm bmm mv dot vdot matmul _int_mm _scaled_mm _scaled_mm_v2 quantized::matmul")
def _matmul(inputs: Inputs, outputs: Outputs) -> Contraction | None:
    left, right, out = inputs[0], inputs[1], outputs[0]
    if left.stored is not None and right.stored is not None:
        return None
    return Contraction(_product(left, right, out), out.numel, out.numel * _epilogue(inputs))


@register("addmm baddbmm addmv addbmm addr _addmm_activation _sparse_addmm")
def _matmul_and_add(inputs: Inputs, outputs: Outputs) -> Contraction:
    name, left, right, out = inputs.schema.name, inputs[1], inputs[2], outputs[0]
    if name.startswith("aten::addr"):
        macs = out.numel
    elif name.startswith("aten::addbmm"):
        macs = left.numel * right.dims[-1]
    else:
        macs = _product(left, right, out)
    beta, alpha = inputs["beta"].value, inputs["alpha"].value
    each = (beta != 0) + (beta not in (0, 1)) + (alpha != 1) + name.endswith("activation")
    return Contraction(macs, out.numel, out.numel * each)


@register("_foreach_mm")
def _matmul_list(inputs: Inputs, outputs: Outputs) -> Contraction:
    macs = sum(map(_product, inputs[0].items, inputs[1].items, outputs[0].items))
    return Contraction(macs, outputs[0].numel)


@register("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback")
def _grouped_matmul(inputs: Inputs, outputs: Outputs) -> Contraction:
    left, right, out = inputs[0].dims, inputs[1].dims, outputs[0]
    # Groups split rows, columns or the inner dimension; in each case every triple is met once.
    batch = left[0] if len(left) == len(right) == 3 else 1
    return Contraction(batch * left[-2] * left[-1] * right[-1], out.numel, out.numel * _epilogue(inputs))


@register(
    """
    aten::linear aten::mkldnn_linear aten::_weight_int8pack_mm aten::_weight_int4pack_mm
    aten::_weight_int4pack_mm_for_cpu aten::_weight_int4pack_mm_with_scales_and_zeros
    aten::_dyn_quant_matmul_4bit aten::_mixed_dtypes_linear aten::_sparse_semi_structured_linear
    linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic linear_dynamic_fp16
    linear_relu_dynamic_fp16 linear_dynamic_fp16_unpacked_weight int4mm_packed_weight_cpu
    linear_with_input_q_dq_qweight_dq_output_fp32 linear_with_input_q_dq_qweight_dq_relu_output_fp32
    _quantized::linear _quantized::linear_dynamic onednn::qlinear_pointwise onednn::linear_dynamic_fp16
    mkldnn::_linear_pointwise mkl::_mkl_linear
    """,
    "quantized",
)
def _linear(inputs: Inputs, outputs: Outputs) -> Contraction:
    """Priced without the weight's shape, which packing hides."""
    out = outputs[0].numel
    packed = inputs.get("W_prepack").items
    return Contraction(out * inputs[0].dims[-1], out, out * _epilogue(inputs, *packed))


def convolved_side(
    side: int, taps: int, stride: int, padding: int, dilation: int, output_padding: int, transposed: bool
) -> int:
    """The length of a convolution's output along one axis."""
    reach = dilation * (taps - 1) + 1
    if transposed:
        return (side - 1) * stride - 2 * padding + reach + output_padding
    return (side + 2 * padding - reach) // stride + 1


def convolution_macs(source: Value, weight: Value, out: Value, transposed: bool) -> int:
    return (source if transposed else out).numel * prod(weight.dims[1:])


@register(
    """
    convolution _convolution convolution_overrideable cudnn_convolution cudnn_convolution_transpose
    cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution miopen_convolution_transpose
    miopen_depthwise_convolution miopen_convolution_relu miopen_convolution_add_relu mkldnn_convolution
    _mps_convolution _mps_convolution_transpose _nnpack_spatial_convolution _slow_conv2d_forward
    slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d
    _conv_depthwise2d conv_depthwise3d
    """
)
def _convolution(inputs: Inputs, outputs: Outputs) -> Contraction:
    transposed = bool(inputs.get("transposed").value) or "transpose" in inputs.schema.name
    out = outputs[0]
    macs = convolution_macs(inputs[0], inputs[1], out, transposed)
    return Contraction(macs, out.numel, out.numel * _epilogue(inputs))


@register(
    """
    conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add conv2d_add_relu
    conv1d_dynamic conv2d_dynamic conv3d_dynamic conv_transpose1d conv_transpose2d conv_transpose3d
    conv_transpose1d_dynamic conv_transpose2d_dynamic conv_transpose3d_dynamic
    """,
    "quantized",
)
def _quantized_convolution(inputs: Inputs, outputs: Outputs) -> Contraction | None:
    packed, out = inputs.get("packed_weight", "weight").items, outputs[0]
    if not packed:
        return None
    macs = convolution_macs(inputs[0], packed[0], out, "transpose" in inputs.schema.name)
    return Contraction(macs, out.numel, out.numel * _epilogue(inputs, *packed))


@register("conv_tbc")
def _time_first_convolution(inputs: Inputs, outputs: Outputs) -> Contraction:
    out = outputs[0].numel
    return Contraction(out * prod(inputs["weight"].dims[:2]), out, out)


@register("convolution_backward convolution_backward_overrideable")
def _convolution_backward(inputs: Inputs, outputs: Outputs) -> Contraction:
    gradient = inputs["grad_output"]
    forward = convolution_macs(inputs["input"], inputs["weight"], gradient, inputs["transposed"].value)
    for_input, for_weight, for_bias = inputs["output_mask"].value
    made = for_input * inputs["input"].numel + for_weight * inputs["weight"].numel
    return Contraction(forward * (for_input + for_weight), made, for_bias * gradient.numel)


def _deformable(inputs: Inputs, out: Value) -> Contraction:
    weight = inputs["weight"].dims
    samples = out.numel // weight[0] * inputs["input"].dims[1] * prod(weight[2:])
    bilinear = samples * (7 + inputs["use_mask"].value)
    return Contraction(out.numel * prod(weight[1:]), out.numel, bilinear + out.numel)


CONTRACTIONS.add("torchvision::deform_conv2d", lambda inputs, outputs: _deformable(inputs, outputs[0]))


@register("torchvision::_deform_conv2d_backward")
def _deformable_backward(inputs: Inputs, outputs: Outputs) -> Contraction:
    return backward_of(_deformable(inputs, inputs["grad"]), outputs)


def backward_of(forward: Contraction, outputs: Outputs, passes: int = 2) -> Contraction:
    """A backward kernel that repeats the forward products, for inputs and for weights."""
    return Contraction(passes * forward.macs, outputs[0].numel, 2 * forward.other_flops)


@register("_trilinear")
def _trilinear(inputs: Inputs, outputs: Outputs) -> Contraction:
    """Two products in turn, as torch runs it: the first two operands, then the third."""
    shapes = []
    for tensor, expand in zip(inputs[:3], inputs[3:6]):
        shape = list(tensor.dims)
        for dim in sorted(expand.value):
            shape.insert(dim, 1)
        shapes.append(shape)
    first = list(map(max, shapes[0], shapes[1]))
    early = set(inputs["sumdim"].value) & set(inputs["expand3"].value)
    kept = [1 if dim in early else size for dim, size in enumerate(first)]
    return Contraction(prod(first) + prod(map(max, kept, shapes[2])), outputs[0].numel)


@register("_euclidean_dist _cdist_forward")
def _distances(inputs: Inputs, outputs: Outputs) -> Contraction:
    out, width = outputs[0].numel, inputs[0].dims[-1]
    if inputs.schema.name == "aten::_cdist_forward":
        return Contraction(0, 0, out * (3 * width + 1))
    # One matrix product of operands that are widened by their norms and by ones.
    return Contraction(out * (width + 2), out, 2 * (inputs[0].numel + inputs[1].numel + out))
