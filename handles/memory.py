"""The `memory` metrics: bytes that each kernel must read and write, mostly from its schema alone."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from jitcount.display.text import BYTES
from jitcount.graph import UNSEEN_KERNEL, Inputs, Schema
from jitcount.handles.contractions import CONTRACTIONS
from jitcount.handles.ignored import OVERWRITING, SHAPE_ONLY
from jitcount.handles.registry import Metric, Outputs, Rule, RuleTable, family, names
from jitcount.handles.scatters import SCATTERS, accumulates, touched_elements
from jitcount.values import Value

_LOOKUPS = names(
    "embedding gather index _unsafe_index _unsafe_masked_index index_select take masked_select narrow_copy "
    "select_copy slice_copy quantized::embedding_byte quantized::embedding_4bit"
)
_BAGS = names(
    "_embedding_bag _embedding_bag_forward_only quantized::embedding_bag_byte quantized::embedding_bag_4bit"
)

# Arguments that a kernel takes but does not read.
_UNREAD: RuleTable[Callable[[Inputs], set[str]]] = RuleTable()
_UNREAD.add(
    """
    max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward
    adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward nll_loss_backward nll_loss2d_backward
    """,
    lambda inputs: {"self"},
)


@_UNREAD.register("addmm baddbmm addmv addbmm addr _addmm_activation")
def _unused_bias(inputs: Inputs) -> set[str]:
    return {"self"} if inputs["beta"].value == 0 else set()


@_UNREAD.register("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def _stand_in_biases(inputs: Inputs) -> set[str]:
    return set() if inputs["has_biases"].value else set(inputs.schema.arguments[3:5])


@_UNREAD.register("_cudnn_rnn _cudnn_rnn_backward")
def _flat_copy_of_weights(inputs: Inputs) -> set[str]:
    return {"weight_buf"}


@_UNREAD.register("convolution_backward convolution_backward_overrideable")
def _convolution_backward(inputs: Inputs) -> set[str]:
    for_input, for_weight, _ = inputs["output_mask"].value
    return {name for name, needed in (("weight", for_input), ("input", for_weight)) if not needed}


@_UNREAD.register(
    "native_batch_norm_backward batch_norm_backward native_layer_norm_backward native_group_norm_backward "
    "_fused_rms_norm_backward"
)
def _norm_backward(inputs: Inputs) -> set[str]:
    for_input, for_weight = inputs["output_mask"].value[:2]
    frozen = inputs.get("train", "update").value is False
    unread = {"bias", *(("save_mean", "save_invstd", "save_var") if frozen else _RUNNING_STATISTICS)}
    if not for_input:
        unread.add("weight")
    if not for_weight and (frozen or not for_input):
        unread |= {"input", "mean", "save_mean", "running_mean"}
    if not for_weight and not for_input:
        unread |= {"rstd", "save_invstd", "save_var", "running_var"}
    return unread


_RUNNING_STATISTICS = ("running_mean", "running_var")


def distinct_bytes(value: Value) -> int:
    """Bytes of a tensor's distinct elements: a broadcast or overlapping view holds fewer than it shows."""
    if value.kind != "tensor":
        return sum(map(distinct_bytes, value.items))
    if value.strides is None or 0 in value.dims:
        return value.nbytes
    walked = [(size, stride) for size, stride in zip(value.dims, value.strides) if stride]
    span = 1 + sum((size - 1) * stride for size, stride in walked)
    return min(prod(size for size, _ in walked), span) * value.itemsize


def _first_argument_bytes(inputs: Inputs, outputs: Outputs) -> int | None:
    """What a kernel reads of its first argument, where that is not all of it."""
    name, first = family(inputs.schema.name), inputs[0]
    in_place = 0 in inputs.schema.written
    if name in SHAPE_ONLY or (name in OVERWRITING and (in_place or name in ("aten::fill", "aten::copy"))):
        return 0
    itemsize = (first.items[0] if first.kind == "opaque" and first.items else first).itemsize
    if name in _LOOKUPS:
        return outputs[0].numel * itemsize
    if name in _BAGS:
        return inputs["indices"].numel * outputs[0].dims[-1] * itemsize
    if name in ("aten::nll_loss_forward", "aten::nll_loss2d_forward"):
        return inputs["target"].numel * itemsize
    if name in SCATTERS and in_place:
        return touched_elements(inputs) * itemsize if accumulates(inputs) else 0
    return None


def _read(inputs: Inputs, outputs: Outputs) -> int:
    schema = inputs.schema
    rule = _UNREAD.get(schema)
    unread = rule(inputs) if rule else ()
    sizes = [
        0 if index in schema.outs or name in unread else distinct_bytes(value)
        for index, (name, value) in enumerate(zip(schema.arguments, inputs))
    ]
    first = _first_argument_bytes(inputs, outputs) if sizes else None
    return sum(sizes) if first is None else first + sum(sizes[1:])


def _write(inputs: Inputs, outputs: Outputs) -> int:
    schema, written = inputs.schema, inputs.schema.written
    name = family(schema.name)
    if name in SCATTERS and 0 in written:
        return touched_elements(inputs) * inputs[0].itemsize
    if name.startswith("aten::_fused_") and "grads" in schema.arguments:
        # A fused optimizer writes its gradients back only after unscaling them.
        written = tuple(index for index in written if index != 1 or inputs["grad_scale"].kind == "tensor")
    in_place = sum(distinct_bytes(inputs[index]) for index in written)
    if "returns_argument" in schema.tags:
        return in_place
    wanted = inputs.get("output_mask", "grad_input_mask").value
    if wanted and len(wanted) == len(outputs):
        outputs = [output for output, needed in zip(outputs, wanted) if needed]
    elif name == "aten::_cudnn_rnn":
        outputs = outputs[:4]  # the fifth is the weights again
    return in_place + sum(map(distinct_bytes, outputs))


def _is_visible(schema: Schema) -> bool:
    """Whether the operands tell the traffic; an op that runs a function of the user's hides it."""
    hidden = schema.name == UNSEEN_KERNEL or schema.name.startswith("higher_order::")
    return not hidden or CONTRACTIONS.get(schema) is not None


def _total(inputs: Inputs, outputs: Outputs) -> int:
    return _read(inputs, outputs) + _write(inputs, outputs)


def find_read(schema: Schema) -> Rule | None:
    return _read if _is_visible(schema) else None


def find_write(schema: Schema) -> Rule | None:
    return _write if _is_visible(schema) else None


def find_total(schema: Schema) -> Rule | None:
    return _total if _is_visible(schema) else None


MEMORY = Metric(
    "memory",
    "memory",
    BYTES,
    find_total,
    label="memory traffic",
    phrase="{} of memory traffic",
    is_default=True,
)
MEMORY_READ = Metric("memory_read", "read", BYTES, find_read, phrase="{} read")
MEMORY_WRITE = Metric("memory_write", "written", BYTES, find_write, phrase="{} written")
