"""Finds which operand of a contraction holds weights, and reduces the operands' values to counts.

Energy models need to know how many spikes met which weights. Tensors are too large to keep or to save, so
each is reduced, while its kernel runs, to a few exact counts that serve every later question.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from jitcount.capture.base.facts import KernelFacts
from jitcount.capture.base.storages import FROM_INPUT, FROM_PARAMETER, Tracked
from jitcount.capture.kernels.convolution_counts import count_convolution
from jitcount.capture.kernels.product_counts import count_layer_product, count_product_of_activations
from jitcount.capture.kernels.spikes import as_array, spike_flags
from jitcount.errors import BadTypeError
from jitcount.graph import Activity, Synapse
from jitcount.handles.contractions import CONVOLUTIONS, FACTORS

_CONVOLUTION_WEIGHT = 1  # the argument's index
_MULTIPLIED_BY_FUSED_KERNELS = ("query", "key", "value", "input")
_SPIKINGJELLY_PREFIX = "sj_"

# How much an operand looks like weights, by what its values were computed from.
_ACTIVATION, _CONSTANT, _PARAMETER = range(3)


class ActivityOptions(NamedTuple):
    """Which counts to take beside SynOps. Each costs passes over the data."""

    effective: bool = True  # NeuroBench's, which must look at every input and weight
    crossbar_sizes: tuple[int, ...] | None = None  # None: all of them


def is_binary_tensor(tensor: Tensor) -> bool:
    """Whether the tensor is bool, or holds only 0 and 1: what jitcount takes for spikes.

    >>> import torch
    >>> from jitcount import is_binary_tensor
    >>> is_binary_tensor(torch.tensor([0.0, 1.0, 1.0]))
    True
    >>> is_binary_tensor(torch.tensor([0.0, 0.5, 1.0]))
    False
    """
    if not isinstance(tensor, Tensor):
        raise BadTypeError(f"is_binary_tensor takes a tensor, not {type(tensor).__name__}")
    return spike_flags(as_array(tensor)) is not None


def observe_synapse(
    facts: KernelFacts,
    args: Sequence[Any],
    tensors: list[Tensor],
    inputs: list[Tracked],
    offsets: list[int],
    options: ActivityOptions | None,
) -> Synapse:
    """Describes one call of a contraction. Values are read only if there are `options`.

    `tensors` are the tensors among `args`; `inputs` and `offsets` say where each of them is stored.
    """
    name = facts.schema.name
    if name in CONVOLUTIONS:
        synapse = _synapse_of(_CONVOLUTION_WEIGHT, inputs, offsets)
        if options is not None:
            synapse.activity = count_convolution(args, options.effective, options.crossbar_sizes)
        return synapse
    if name in FACTORS and not any(tensor.is_nested for tensor in tensors):
        left, right = FACTORS[name]
        weight = _find_weight(left, right, inputs)
        synapse = _synapse_of(weight, inputs, offsets)
        if options is None:
            return synapse
        if weight is None:
            synapse.activity = count_product_of_activations(args[left], args[right], options.effective)
        else:
            synapse.activity = count_layer_product(
                args[left], args[right], weight == left, options.effective, options.crossbar_sizes
            )
        return synapse
    # A fused kernel hides its products. Its activity is known only if no spikes enter it at all.
    if options is not None and not _spikes_may_enter(facts, args, tensors):
        return Synapse(activity=Activity(spiking=False))
    return Synapse()


def _synapse_of(weight: int | None, inputs: list[Tracked], offsets: list[int]) -> Synapse:
    if weight is None:
        return Synapse(identity=(0, 0))  # no weight has the number 0
    return Synapse(weight, (inputs[weight].weight_number, offsets[weight]))


def _find_weight(left: int, right: int, inputs: list[Tracked]) -> int | None:
    """Which of two factors holds the weights, or None if both are activations. A tie goes to the right."""
    left_origin, right_origin = _origin(inputs[left]), _origin(inputs[right])
    if left_origin == right_origin == _ACTIVATION:
        return None
    return left if left_origin > right_origin else right


def _origin(tracked: Tracked) -> int:
    if tracked.derived_from & FROM_INPUT:
        return _ACTIVATION
    if tracked.derived_from & FROM_PARAMETER:
        return _PARAMETER
    return _CONSTANT


def _spikes_may_enter(facts: KernelFacts, args: Sequence[Any], tensors: list[Tensor]) -> bool:
    """For a fused kernel: whether an operand that it multiplies may be spiking."""
    if facts.schema.name.startswith(_SPIKINGJELLY_PREFIX):
        return True
    by_name = dict(zip(facts.schema.arguments, args))
    operands = [by_name[name] for name in _MULTIPLIED_BY_FUSED_KERNELS if name in by_name]
    return any(operand.is_nested or is_binary_tensor(operand) for operand in operands or tensors[:1])
