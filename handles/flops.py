"""The `flops` metric. docs/counting.md has these prices as a table."""

from __future__ import annotations

from functools import cache
from math import log2, prod

from jitcount.display.text import Unit
from jitcount.graph import Inputs, Schema
from jitcount.handles import elementwise, recurrent
from jitcount.handles.contractions import CONTRACTIONS, NORMALISE, SOFTMAX, SOFTMAX_BACKWARD, contraction_size
from jitcount.handles.ignored import only_moves
from jitcount.handles.neurons import NEURONS
from jitcount.handles.registry import Metric, Outputs, Rule, RuleTable, given, per_input, per_output, zero
from jitcount.handles.scatters import SCATTERS, accumulates, touched_elements
from jitcount.values import Value

RULES: RuleTable[Rule] = RuleTable()


def _ranks(pattern: str, ranks: str = "123") -> str:
    return " ".join(name.format(rank) for name in pattern.split() for rank in ranks)


def _reduction(cost: int) -> Rule:
    def rule(inputs: Inputs, outputs: Outputs) -> int:
        return 0 if elementwise.is_integral(*inputs, *outputs) else cost * inputs[0].numel

    return rule


RULES.add("cumsum cumprod cummax cummin _cummax_helper _cummin_helper histc bincount trace", _reduction(1))
RULES.add("linalg_vector_norm linalg__powsum norm native_norm aminmax _aminmax", _reduction(2))
RULES.add("var std var_mean std_mean logsumexp logcumsumexp _logcumsumexp dist allclose", _reduction(4))
RULES.add("_softmax _log_softmax _safe_softmax _masked_softmax quantized::softmax", per_input(SOFTMAX))
RULES.add(
    "_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward", per_input(SOFTMAX_BACKWARD)
)
RULES.add("glu", per_output(2))
RULES.add("glu_backward", per_input(6))
RULES.add("linalg_cross _weight_norm_interface renorm", per_input(3))
RULES.add("_weight_norm_interface_backward", per_input(6))
RULES.add("_amp_foreach_non_finite_check_and_unscale", per_input(2))
RULES.add("_amp_update_scale", per_input(1))
RULES.add("c10d::allreduce _c10d_functional::all_reduce", per_input(1))


# Normalisation


def _affine(inputs: Inputs) -> int:
    return given(inputs.get("weight")) + given(inputs.get("bias"))


def _uses_batch_statistics(inputs: Inputs) -> bool:
    name = inputs.schema.name
    flag = inputs.get("training", "train", "update").value
    return bool(flag) or "with_update" in name or (flag is None and name.endswith("backward"))


@RULES.register(
    """
    native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_no_update
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_with_update
    quantized_batch_norm batch_norm_elemt
    """
)
def _batch_norm(inputs: Inputs, outputs: Outputs) -> int:
    # With running statistics, all of it folds into one scale and one shift.
    return inputs[0].numel * (NORMALISE + _affine(inputs) if _uses_batch_statistics(inputs) else 2)


@RULES.register(
    "native_layer_norm native_group_norm quantized::layer_norm quantized::group_norm quantized::instance_norm"
)
def _norm(inputs: Inputs, outputs: Outputs) -> int:
    return inputs[0].numel * (NORMALISE + _affine(inputs))


@RULES.register("_fused_rms_norm")
def _rms_norm(inputs: Inputs, outputs: Outputs) -> int:
    return inputs[0].numel * (3 + _affine(inputs))


@RULES.register(
    """
    native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward
    native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward
    """
)
def _norm_backward(inputs: Inputs, outputs: Outputs) -> int:
    mask = inputs.get("output_mask").value or [True] * 3
    frozen_statistics = "batch_norm" in inputs.schema.name and not _uses_batch_statistics(inputs)
    costs = (1 if frozen_statistics else 8, 4, 1)  # for the input, the weight, the bias
    return inputs["input"].numel * sum(cost for cost, wanted in zip(costs, mask) if wanted)


RULES.add("batch_norm_stats batch_norm_update_stats", per_input(4))
RULES.add("batch_norm_gather_stats batch_norm_gather_stats_with_counts", per_input(6, index=1))
RULES.add("batch_norm_backward_reduce batch_norm_backward_elemt", per_input(5))


# Pooling and interpolation


def _window(inputs: Inputs) -> int:
    kernel = inputs["kernel_size"].value
    rank = next(int(digit) for digit in inputs.schema.name if digit.isdigit())
    return prod(kernel) if len(kernel) > 1 else kernel[0] ** rank


@RULES.register(
    _ranks(
        "avg_pool{}d max_pool{}d_with_indices max_pool{}d fractional_max_pool{}d quantized_max_pool{}d "
        "mkldnn_max_pool{}d quantized::max_pool{}d"
    )
)
def _pool(inputs: Inputs, outputs: Outputs) -> int:
    return outputs[0].numel * _window(inputs)


RULES.add(_ranks("avg_pool{}d_backward"), lambda inputs, outputs: inputs[0].numel * _window(inputs))


def _adaptive_taps(large: Value, small: Value) -> int:
    """Elements in all windows; neighbouring windows overlap where the sizes do not divide."""
    return prod(
        size if size == out else sum(-(-(i + 1) * size // out) - i * size // out for i in range(out))
        for size, out in zip(large.dims, small.dims)
    )


RULES.add(
    _ranks("_adaptive_avg_pool{}d adaptive_avg_pool{}d adaptive_max_pool{}d mkldnn_adaptive_avg_pool{}d"),
    lambda inputs, outputs: _adaptive_taps(inputs[0], outputs[0]),
)
RULES.add(
    _ranks("_adaptive_avg_pool{}d_backward adaptive_avg_pool{}d_backward"),
    lambda inputs, outputs: _adaptive_taps(outputs[0], inputs[0]),
)
# Each incoming gradient is added to one place.
RULES.add(
    _ranks(
        "max_pool{}d_with_indices_backward adaptive_max_pool{}d_backward fractional_max_pool{}d_backward "
        "upsample_nearest{}d_backward _upsample_nearest_exact{}d_backward reflection_pad{}d_backward "
        "replication_pad{}d_backward"
    )
    + " embedding_dense_backward unfold_backward col2im",
    per_input(1),
)

for _kernel, _taps in {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16}.items():
    RULES.add(f"upsample_{_kernel}", per_output(2 * _taps - 1))
    RULES.add(f"upsample_{_kernel}_backward", per_input(2 * _taps))


@RULES.register(
    " ".join(
        f"_upsample_{kernel}2d_aa{suffix}"
        for kernel in ("bilinear", "bicubic", "lanczos")
        for suffix in ("", "_backward")
    )
)
def _antialiased(inputs: Inputs, outputs: Outputs) -> int:
    """Width first and then height, each with a filter that widens as the image shrinks."""
    name = inputs.schema.name
    source, out = (outputs[0], inputs[0]) if name.endswith("backward") else (inputs[0], outputs[0])
    taps = 2 if "bilinear" in name else 4 if "bicubic" in name else 6
    (height, width), (new_height, new_width) = source.dims[-2:], out.dims[-2:]
    products = height * max(width, new_width) + max(height, new_height) * new_width
    return 2 * taps * prod(source.dims[:-2]) * products


@RULES.register(_ranks("grid_sampler_{}d grid_sampler_{}d_backward", "23") + " cudnn_grid_sampler")
def _grid_sample(inputs: Inputs, outputs: Outputs) -> int:
    rank = inputs["grid"].dims[-1]
    taps = {0: 2**rank, 1: 1, 2: 4**rank}[inputs.get("interpolation_mode").value or 0]
    if inputs.schema.name.endswith("backward"):
        return inputs[0].numel * 2 * taps * sum(inputs["output_mask"].value)
    return outputs[0].numel * (2 * taps - 1)


@RULES.register("affine_grid_generator cudnn_affine_grid_generator")
def _affine_grid(inputs: Inputs, outputs: Outputs) -> int:
    return outputs[0].numel * 2 * inputs[0].dims[-1]


@RULES.register("torchvision::roi_align torchvision::ps_roi_align")
def _roi_align(inputs: Inputs, outputs: Outputs) -> int | None:
    samples = inputs["sampling_ratio"].value
    return outputs[0].numel * 8 * samples**2 if samples > 0 else None  # else the boxes' sizes decide


# Scatters and bags


@RULES.register(" ".join(SCATTERS))
def _scatter(inputs: Inputs, outputs: Outputs) -> int:
    return touched_elements(inputs) if accumulates(inputs) and not elementwise.is_integral(inputs[0]) else 0


@RULES.register(
    "_embedding_bag _embedding_bag_forward_only quantized::embedding_bag_byte quantized::embedding_bag_4bit"
)
def _bag(inputs: Inputs, outputs: Outputs) -> int:
    return inputs["indices"].numel * outputs[0].dims[-1] * (1 + given(inputs["per_sample_weights"]))


RULES.add(
    "_embedding_bag_backward _embedding_bag_dense_backward",
    lambda inputs, outputs: inputs["indices"].numel * inputs[0].dims[-1],
)
RULES.add("embedding_renorm", lambda inputs, outputs: 3 * inputs["indices"].numel * inputs[0].dims[-1])


# Losses

for _cost, _losses in {
    3: "mse_loss",
    4: "smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss",
    7: "binary_cross_entropy binary_cross_entropy_with_logits",
}.items():
    for _loss in _losses.split():
        RULES.add(_loss, per_input(_cost))
        RULES.add(f"{_loss}_backward", per_input(_cost, index=1))


@RULES.register("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _negative_log_likelihood(inputs: Inputs, outputs: Outputs) -> int:
    return inputs["target"].numel * (1 + given(inputs["weight"]))


# Quantisation, fused recurrent cells, Fourier transforms

RULES.add("quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize", per_input(2))
RULES.add(
    """
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
    """,
    per_input(4),
)
RULES.add(
    "add mul add_scalar mul_scalar relu6 hardswish leaky_relu elu celu prelu sigmoid clamp threshold",
    per_output(1),
    "quantized",
)
RULES.add(
    "add_relu mul_relu add_scalar_relu mul_scalar_relu embedding_byte embedding_4bit batch_norm "
    + _ranks("batch_norm{}d"),
    per_output(2),
    "quantized",
)
RULES.add("batch_norm_relu " + _ranks("batch_norm{}d_relu"), per_output(3), "quantized")


@RULES.register(
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl "
    "_thnn_fused_gru_cell_backward"
)
def _fused_cell(inputs: Inputs, outputs: Outputs) -> int:
    gates = 4 if "lstm" in inputs.schema.name else 3
    if "backward" in inputs.schema.name:
        return outputs[0].numel // gates * 2 * recurrent.CELL_FLOPS[gates]
    return outputs[0].numel * (recurrent.CELL_FLOPS[gates] + 2 * gates * given(inputs["input_bias"]))


@RULES.register("_fft_c2c _fft_r2c _fft_c2r")
def _fourier(inputs: Inputs, outputs: Outputs) -> int:
    """The usual 5 N log2 N, and half of it for a real signal."""
    signal = outputs[0] if inputs.schema.name.endswith("c2r") else inputs[0]
    length = prod(signal.dims[dim] for dim in inputs["dim"].value)
    return round((5 if inputs.schema.name.endswith("c2c") else 2.5) * signal.numel * log2(max(length, 1)))


_any_reduction = _reduction(1)


def _contraction(inputs: Inputs, outputs: Outputs) -> int | None:
    size = contraction_size(inputs, outputs)
    return None if size is None else 2 * size.macs + size.other_flops


@cache
def find_plain(schema: Schema) -> Rule | None:
    """The rule of a kernel that is known not to contract."""
    if only_moves(schema):
        return zero
    rule = RULES.get(schema) or NEURONS.get(schema) or elementwise.find(schema)
    return rule or (_any_reduction if "reduction" in schema.tags else None)


def find(schema: Schema) -> Rule | None:
    return _contraction if CONTRACTIONS.get(schema) else find_plain(schema)


FLOPS = Metric("flops", "FLOPs", Unit("FLOPs", takes_prefix=True), find, is_default=True)
