"""The `memory` metrics: bytes that each kernel must read and write.

A kernel reads its operands and writes its results, so its schema is enough. `unread` has the arguments that
a kernel does not read at all, and two tables here have the other exceptions.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from jitcount.display.text import BYTES
from jitcount.graph import UNSEEN_KERNEL, Inputs, Schema
from jitcount.handles.contractions import CONTRACTIONS
from jitcount.handles.embeddings import BAGS, bag_elements
from jitcount.handles.registry import Metric, Outputs, Rule, RuleTable
from jitcount.handles.scatters import SCATTERS, accumulates, touched_elements
from jitcount.handles.unread import unread_arguments
from jitcount.values import Value


def _distinct_bytes(value: Value) -> int:
    """Bytes of a tensor's distinct elements: a broadcast or overlapping view holds fewer than it shows."""
    if value.kind != "tensor":
        return sum(map(_distinct_bytes, value.items))
    if value.strides is None or 0 in value.dims:
        return value.nbytes
    not_broadcast = [(size, stride) for size, stride in zip(value.dims, value.strides) if stride != 0]
    shown = prod(size for size, _ in not_broadcast)
    spanned = 1 + sum((size - 1) * stride for size, stride in not_broadcast)
    return min(shown, spanned) * value.itemsize


# Reading

# Kernels that pick elements out of their first argument: the bytes that they read of it.
PARTLY_READ: RuleTable[Callable[[Inputs, Outputs], int]] = RuleTable()


def _table_itemsize(table: Value) -> int:
    is_packed = table.kind == "opaque" and table.items
    return table.items[0].itemsize if is_packed else table.itemsize


@PARTLY_READ.register(
    """
    embedding gather index _unsafe_index _unsafe_masked_index index_select take masked_select
    narrow_copy select_copy slice_copy quantized::embedding_byte quantized::embedding_4bit
    """
)
def _lookup_reads(inputs: Inputs, outputs: Outputs) -> int:
    return outputs[0].numel * _table_itemsize(inputs[0])


@PARTLY_READ.register(BAGS)
def _bag_reads(inputs: Inputs, outputs: Outputs) -> int:
    return bag_elements(inputs, outputs) * _table_itemsize(inputs[0])


@PARTLY_READ.register("nll_loss_forward nll_loss2d_forward")
def _likelihood_reads(inputs: Inputs, outputs: Outputs) -> int:
    return inputs["target"].numel * inputs[0].itemsize


@PARTLY_READ.register(" ".join(SCATTERS))
def _scatter_reads(inputs: Inputs, outputs: Outputs) -> int:
    target = inputs[0]
    if 0 not in inputs.schema.written:
        return _distinct_bytes(target)  # out of place, it copies the target first
    if accumulates(inputs):
        return touched_elements(inputs) * target.itemsize
    return 0


def _read(inputs: Inputs, outputs: Outputs) -> int:
    schema = inputs.schema
    unread, partly_read = unread_arguments(inputs), PARTLY_READ.get(schema)
    total = 0
    for position, (name, value) in enumerate(zip(schema.arguments, inputs)):
        if position == 0 and partly_read is not None:
            total += partly_read(inputs, outputs)
        elif position not in schema.outs and name not in unread:
            total += _distinct_bytes(value)
    return total


# Writing

# Kernels that write less than their schemas say: all the bytes that they write.
PARTLY_WRITTEN: RuleTable[Callable[[Inputs, Outputs], int]] = RuleTable()


def _declared_writes(inputs: Inputs, outputs: Outputs) -> int:
    """The arguments that a kernel changes in place, and the results that are asked of it."""
    schema = inputs.schema
    in_place = sum(_distinct_bytes(inputs[position]) for position in schema.written)
    if "returns_argument" in schema.tags:
        return in_place
    mask = inputs.get("output_mask", "grad_input_mask").value
    if mask and len(mask) == len(outputs):
        outputs = [output for output, is_wanted in zip(outputs, mask) if is_wanted]
    return in_place + sum(map(_distinct_bytes, outputs))


@PARTLY_WRITTEN.register(" ".join(SCATTERS))
def _scatter_writes(inputs: Inputs, outputs: Outputs) -> int:
    if 0 in inputs.schema.written:
        return touched_elements(inputs) * inputs[0].itemsize
    return _declared_writes(inputs, outputs)


@PARTLY_WRITTEN.register("_fused_sgd _fused_adam _fused_adamw _fused_adagrad")
def _optimizer_writes(inputs: Inputs, outputs: Outputs) -> int:
    """A fused optimizer writes its gradients back only after unscaling them."""
    total = _declared_writes(inputs, outputs)
    may_write_gradients = inputs.schema.arguments.index("grads") in inputs.schema.written
    if may_write_gradients and inputs["grad_scale"].kind != "tensor":
        total -= _distinct_bytes(inputs["grads"])
    return total


@PARTLY_WRITTEN.register("_cudnn_rnn")
def _cudnn_stack_writes(inputs: Inputs, outputs: Outputs) -> int:
    return _declared_writes(inputs, outputs[:4])  # the fifth result is the weights again


def _write(inputs: Inputs, outputs: Outputs) -> int:
    rule = PARTLY_WRITTEN.get(inputs.schema) or _declared_writes
    return rule(inputs, outputs)


def _is_visible(schema: Schema) -> bool:
    """Whether the operands tell the traffic; an op that runs a function of the user's hides it."""
    if schema.name.startswith("higher_order::"):
        return CONTRACTIONS.get(schema) is not None
    return schema.name != UNSEEN_KERNEL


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
