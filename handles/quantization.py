"""Conversion to and from quantized tensors, and elementwise kernels on them."""

from jitcount.handles.arithmetic import ARITHMETIC, per_input, per_output

_CONVERT = 2  # a scale and a zero point

ARITHMETIC.add(
    "quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize", per_input(_CONVERT)
)
# There and back again.
ARITHMETIC.add(
    """
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
    """,
    per_input(2 * _CONVERT),
)
# These dequantize the rows that they fetch.
ARITHMETIC.add("embedding_byte embedding_4bit", per_output(_CONVERT), namespace="quantized")

ARITHMETIC.add(
    "add mul add_scalar mul_scalar relu6 hardswish leaky_relu elu celu prelu sigmoid clamp threshold",
    per_output(1),
    namespace="quantized",
)
ARITHMETIC.add("add_relu mul_relu add_scalar_relu mul_scalar_relu", per_output(2), namespace="quantized")
