"""The rarer kernels that sum what indices select. embeddings.py and scatters.py have the usual ones."""

from __future__ import annotations

from jitcount.graph import Inputs
from jitcount.handles.arithmetic import ARITHMETIC, is_integral
from jitcount.handles.registry import Outputs, given


@ARITHMETIC.register(
    """
    embedding_bag_byte_rowwise_offsets embedding_bag_4bit_rowwise_offsets embedding_bag_2bit_rowwise_offsets
    torchao::_scaled_embedding_bag
    """,
    namespace="quantized",
)
def _packed_bag(inputs: Inputs, outputs: Outputs) -> int | None:
    if inputs.get("pruned_weights").value:
        return None  # which rows are left is data
    per_element = 2 if given(inputs.get("per_sample_weights")) else 1
    width = outputs[0].dims[-1]
    return inputs["indices"].numel * width * per_element


@ARITHMETIC.register("_embedding_bag_per_sample_weights_backward")
def _sample_weight_gradients(inputs: Inputs, outputs: Outputs) -> int:
    """Each row that was fetched, times its bag's gradient, summed."""
    width = inputs["grad"].dims[-1]
    return inputs["indices"].numel * width * 2


@ARITHMETIC.register("_unsafe_masked_index_put_accumulate")
def _masked_accumulate(inputs: Inputs, outputs: Outputs) -> int:
    """Values that the mask hides are added too, as zeros."""
    values = inputs["values"]
    return 0 if is_integral(values) else values.numel
