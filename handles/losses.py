"""Losses that run as one kernel. The others are made of elementwise kernels and reductions."""

from __future__ import annotations

from jitcount.graph import Inputs
from jitcount.handles.arithmetic import ARITHMETIC, per_input
from jitcount.handles.registry import Outputs, given

# `self` is the prediction, in forward and backward alike.
ARITHMETIC.add("mse_loss mse_loss_backward", per_input(3, "self"))
ARITHMETIC.add(
    """
    smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    soft_margin_loss soft_margin_loss_backward multi_margin_loss multi_margin_loss_backward
    """,
    per_input(4, "self"),
)
ARITHMETIC.add(
    "binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits",
    per_input(7, "self"),
)


@ARITHMETIC.register("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _negative_log_likelihood(inputs: Inputs, outputs: Outputs) -> int:
    """It looks at one class for each target."""
    per_target = 2 if given(inputs["weight"]) else 1
    return inputs["target"].numel * per_target
