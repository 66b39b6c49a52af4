"""FLOPs of kernels that work element by element, singly or on lists (foreach and fused optimizers)."""

from __future__ import annotations

from jitcount.graph import Inputs, Schema
from jitcount.handles.registry import Outputs, Rule, RuleTable, family, names
from jitcount.values import Value

# FLOPs an element. Any other elementwise kernel costs 1, transcendental functions included.
_COSTS = {
    name: cost
    for cost, operators in {
        2: "addcmul addcdiv leaky_relu_backward native_dropout native_dropout_backward _add_relu xlogy "
        "_masked_scale hardsigmoid_backward floor_divide",
        3: "lerp sigmoid_backward tanh_backward logit_backward elu_backward hardswish_backward "
        "_prelu_kernel_backward softplus_backward log_sigmoid_backward",
        5: "silu_backward mish_backward gelu_backward",
    }.items()
    for name in names(operators)
}

# Elementwise, though torch does not tag them so.
_UNTAGGED = _COSTS.keys() | names(
    """
    hardswish hardtanh_backward hardshrink_backward softshrink_backward _prelu_kernel log_sigmoid_forward
    rrelu_with_noise rrelu_with_noise_backward polar
    """
)
_COMPARISONS = names("eq ne lt le gt ge isnan isinf isneginf isposinf signbit")


def is_elementwise(schema: Schema) -> bool:
    return "pointwise" in schema.tags or family(schema.name) in _UNTAGGED


def is_integral(*values: Value) -> bool:
    """Arithmetic on indices and masks is no floating-point work."""
    tensors = [tensor for value in values for tensor in value.tensors()]
    return all(tensor.dtype_name.startswith(("int", "uint", "bool")) for tensor in tensors)


def _cost(name: str, inputs: Inputs) -> int:
    scale = inputs.get("value") if name.startswith("aten::addc") else inputs.get("alpha")
    scaled = name.startswith(("aten::add", "aten::sub", "aten::rsub")) and scale.value not in (None, 1)
    scaled_by_list = name.startswith("aten::addc") and inputs.get("scalars").kind != "constant"
    return _COSTS.get(name, 1) + (scaled or scaled_by_list)


def _single(inputs: Inputs, outputs: Outputs) -> int:
    name = family(inputs.schema.name)
    if is_integral(*inputs) if name in _COMPARISONS else is_integral(*inputs, *outputs):
        return 0
    return outputs[0].numel * _cost(name, inputs)


def _foreach(inputs: Inputs, outputs: Outputs) -> int:
    name = family(inputs.schema.name).replace("_foreach_", "")
    cost = 2 if name in ("aten::norm", "aten::powsum") else _cost(name, inputs)
    tensors = (inputs[0].tensors() or outputs[0].tensors()) if inputs else []
    return cost * sum(tensor.numel for tensor in tensors if not is_integral(tensor))


_OPTIMIZERS: RuleTable[Rule] = RuleTable()


@_OPTIMIZERS.register("_fused_sgd")
def _sgd(inputs: Inputs, outputs: Outputs) -> int:
    decay, momentum = inputs["weight_decay"].value != 0, inputs["momentum"].value != 0
    running = momentum and not inputs["is_first_step"].value
    each = 2 + 2 * decay + running * (2 + (inputs["dampening"].value != 0)) + 2 * inputs["nesterov"].value
    return inputs[0].numel * (each + inputs["maximize"].value)


@_OPTIMIZERS.register("_fused_adam _fused_adamw")
def _adam(inputs: Inputs, outputs: Outputs) -> int:
    decay = (inputs["weight_decay"].value != 0) * (1 if "adamw" in inputs.schema.name else 2)
    # First moment 3, second moment 4, denominator 3, update 3: as the unfused optimizer runs it.
    return inputs[0].numel * (13 + decay + inputs["amsgrad"].value + inputs["maximize"].value)


@_OPTIMIZERS.register("_fused_adagrad")
def _adagrad(inputs: Inputs, outputs: Outputs) -> int:
    return inputs[0].numel * (7 + 2 * (inputs["weight_decay"].value != 0) + inputs["maximize"].value)


def find(schema: Schema) -> Rule | None:
    if is_elementwise(schema):
        return _single
    return _foreach if schema.name.startswith("aten::_foreach_") else _OPTIMIZERS.get(schema)
