"""Embedding kernels that do arithmetic. A plain lookup does none."""

from __future__ import annotations

from jitcount.graph import Inputs
from jitcount.handles.arithmetic import ARITHMETIC, per_input
from jitcount.handles.registry import Outputs, given

BAGS = (
    "_embedding_bag _embedding_bag_forward_only quantized::embedding_bag_byte quantized::embedding_bag_4bit"
)


def _bag_elements(inputs: Inputs, outputs: Outputs) -> int:
    """How many elements of the table a bag kernel fetches."""
    width = outputs[0].dims[-1]
    return inputs["indices"].numel * width


@ARITHMETIC.register(BAGS)
def _bag(inputs: Inputs, outputs: Outputs) -> int:
    per_element = 2 if given(inputs["per_sample_weights"]) else 1
    return _bag_elements(inputs, outputs) * per_element


@ARITHMETIC.register("_embedding_bag_backward _embedding_bag_dense_backward")
def _bag_backward(inputs: Inputs, outputs: Outputs) -> int:
    width = inputs["grad"].dims[-1]
    return inputs["indices"].numel * width


@ARITHMETIC.register("embedding_renorm")
def _renormalise_rows(inputs: Inputs, outputs: Outputs) -> int:
    """A vector norm and a scale, for each row that is looked up."""
    width = inputs["self"].dims[-1]
    return inputs["indices"].numel * width * 3


ARITHMETIC.add("embedding_dense_backward", per_input(1, "grad_output"))
