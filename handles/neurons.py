"""FLOPs of SpikingJelly's neuron kernels, counted from each neuron's update equations."""

from __future__ import annotations

from math import prod

from jitcount.graph import Inputs
from jitcount.handles.contractions import Contraction, backward_of, register
from jitcount.handles.registry import Outputs, Rule, RuleTable

NEURONS: RuleTable[Rule] = RuleTable()

# FLOPs to charge the membrane for one step.
_CHARGE = {
    "if": 1,
    "activation_aware_if": 2,
    "lif": 4,
    "plif": 4,
    "ilif": 4,
    "clif": 9,
    "qif": 7,
    "eif": 9,
    "izhikevich": 15,
}
_FIRE = 2  # subtract the threshold, and compare
_SOFT_RESET, _HARD_RESET = 2, 4
_SURROGATE_AND_CHAIN = 8


def _per_step(inputs: Inputs) -> int:
    neuron = inputs.schema.name.partition("::")[0].removeprefix("sj_").removesuffix("_linear")
    soft = inputs.get("reset", "v_reset").value is None or inputs.get("soft_reset").value
    return _CHARGE[neuron] + _FIRE + (_SOFT_RESET if soft else _HARD_RESET)


def _kernels(direction: str) -> str:
    return " ".join(f"sj_{neuron}::{prefix}{direction}" for neuron in _CHARGE for prefix in ("", "native_"))


@NEURONS.register(_kernels("forward"))
def _forward(inputs: Inputs, outputs: Outputs) -> int:
    return inputs[0].numel * _per_step(inputs)


@NEURONS.register(_kernels("backward"))
def _backward(inputs: Inputs, outputs: Outputs) -> int:
    return inputs[0].numel * (_per_step(inputs) + _SURROGATE_AND_CHAIN)


@register("sj_if_linear::forward sj_lif_linear::forward sj_if_linear::backward sj_lif_linear::backward")
def _neuron_then_linear(inputs: Inputs, outputs: Outputs) -> Contraction:
    source, weight = inputs["x_seq"], inputs["weight_t"]
    out = prod(source.dims[:-1]) * weight.dims[1]
    other = source.numel * _per_step(inputs) + (out if inputs["bias"].numel else 0)
    forward = Contraction(out * weight.dims[0], out, other)
    return backward_of(forward, outputs) if inputs.schema.name.endswith("backward") else forward
