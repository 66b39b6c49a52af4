"""Fused optimizers, each counted as its unfused form runs, and the gradient scaler's kernels."""

from __future__ import annotations

from functools import partial

from jitcount.graph import Inputs
from jitcount.handles.arithmetic import ARITHMETIC, per_input
from jitcount.handles.registry import Outputs

# FLOPs a parameter.
_DECAY_IN_GRADIENT = 2  # gradient + decay * parameter
_DECOUPLED_DECAY = 1  # parameter * (1 - rate * decay)


def _step_flops(inputs: Inputs, per_parameter: int, decay: int = _DECAY_IN_GRADIENT) -> int:
    """The FLOPs of a step: an optimizer's own, and those of the options that all of them have."""
    if inputs["weight_decay"].value != 0:
        per_parameter += decay
    if inputs["maximize"].value:
        per_parameter += 1  # negate the gradient
    return inputs["self"].numel * per_parameter


@ARITHMETIC.register("_fused_sgd")
def _sgd(inputs: Inputs, outputs: Outputs) -> int:
    per_parameter = 2  # parameter - rate * gradient
    # The first step only copies the gradient into the momentum buffer.
    if inputs["momentum"].value != 0 and not inputs["is_first_step"].value:
        per_parameter += 2
        if inputs["dampening"].value != 0:
            per_parameter += 1
    if inputs["nesterov"].value:
        per_parameter += 2
    return _step_flops(inputs, per_parameter)


def _adam(inputs: Inputs, outputs: Outputs, decay: int) -> int:
    first_moment, second_moment, denominator, update = 3, 4, 3, 3
    per_parameter = first_moment + second_moment + denominator + update
    if inputs["amsgrad"].value:
        per_parameter += 1
    return _step_flops(inputs, per_parameter, decay)


ARITHMETIC.add("_fused_adam", partial(_adam, decay=_DECAY_IN_GRADIENT))
ARITHMETIC.add("_fused_adamw", partial(_adam, decay=_DECOUPLED_DECAY))


@ARITHMETIC.register("_fused_adagrad")
def _adagrad(inputs: Inputs, outputs: Outputs) -> int:
    sum_of_squares, denominator, update = 2, 2, 3
    return _step_flops(inputs, sum_of_squares + denominator + update)


ARITHMETIC.add("_amp_foreach_non_finite_check_and_unscale", per_input(2))
ARITHMETIC.add("_amp_update_scale", per_input(1))
