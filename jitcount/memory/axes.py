"""For each kernel: which dimension of each operand lines up with a dimension of its result."""

from __future__ import annotations

from collections.abc import Callable

from jitcount.graph import Inputs, Op
from jitcount.handles.attention import HEADS_FIRST
from jitcount.handles.contractions import FACTORS
from jitcount.handles.elementwise import is_elementwise
from jitcount.handles.ignored import MOVEMENT, OVERWRITING, SHAPE_ONLY
from jitcount.handles.registry import RuleTable, family, names
from jitcount.values import Value

# By argument position: its dimension that lines up. An argument that is left out is needed whole.
Dims = dict[int, int | None]


class Mixes(Exception):
    """The kernel cannot make a part of its result from the same part of its operands."""


_RULES: RuleTable[Callable[[Inputs, Value, int], Dims]] = RuleTable()
_COPIES = names("_to_copy clone tril triu") | OVERWRITING
# They give the same values wherever along a dimension they are asked for.
_UNIFORM = SHAPE_ONLY | names("zeros ones full empty empty_strided rand randn")
MIXES = "mixes values along that dimension"


def _broadcast(operand: Value, result: Value, dim: int) -> int | None:
    own = dim - len(result.dims) + len(operand.dims)
    return own if own >= 0 and operand.dims[own] == result.dims[dim] else None


def _dims_of(argument: Value, rank: int) -> set[int]:
    value = argument.value
    listed = [value] if isinstance(value, int) else value or range(rank)
    return {dim % max(rank, 1) for dim in listed}


def _elementwise(inputs: Inputs, result: Value, dim: int) -> Dims:
    return {i: _broadcast(each, result, dim) for i, each in enumerate(inputs) if each.kind == "tensor"}


def _product(inputs: Inputs, result: Value, dim: int) -> Dims:
    left, right = FACTORS[inputs.schema.name]
    dims: Dims = {0: _broadcast(inputs[0], result, dim)} if left else {}
    rank = len(inputs[left].dims)
    if dim < rank - 2:
        return dims | {left: dim, right: dim}
    operand = left if dim == rank - 2 else right
    if inputs.synapse is not None and inputs.synapse.weight == operand:
        raise Mixes(MIXES)  # the output features, each of which sums over all input features
    return dims | {operand: dim}


@_RULES.register("_softmax _log_softmax _safe_softmax cumsum cumprod cummax cummin sort topk flip roll glu")
def _along_one_dim(inputs: Inputs, result: Value, dim: int) -> Dims:
    if dim in _dims_of(inputs.get("dim", "dims"), len(result.dims)):
        raise Mixes(MIXES)
    return {0: dim}


def _reduction(inputs: Inputs, result: Value, dim: int) -> Dims:
    rank = len(inputs[0].dims)
    reduced = _dims_of(inputs.get("dim"), rank)
    if len(result.dims) == rank and dim in reduced:
        raise Mixes(MIXES)
    return {
        0: dim if len(result.dims) == rank else [each for each in range(rank) if each not in reduced][dim]
    }


@_RULES.register("native_layer_norm _fused_rms_norm")
def _layer_norm(inputs: Inputs, result: Value, dim: int) -> Dims:
    return _leading(dim, len(result.dims) - len(inputs["normalized_shape"].items))


def _leading(dim: int, count: int) -> Dims:
    if dim >= count:
        raise Mixes(MIXES)
    return {0: dim}


@_RULES.register("native_batch_norm cudnn_batch_norm")
def _batch_norm(inputs: Inputs, result: Value, dim: int) -> Dims:
    if dim == 1:
        return {0: 1, 1: 0, 2: 0, 3: 0, 4: 0}
    if inputs["training"].value:
        raise Mixes(MIXES)
    return {0: dim}


_RULES.add("native_group_norm", lambda inputs, result, dim: _leading(dim, 1))


@_RULES.register("convolution")
def _convolution(inputs: Inputs, result: Value, dim: int) -> Dims:
    pointwise = dim > 1 and inputs[1].dims[dim] == 1 and inputs[0].dims[dim] == result.dims[dim]
    unpadded = not any(inputs["padding"].value)
    return {0: dim} if pointwise and unpadded else _leading(dim, 1)


@_RULES.register("constant_pad_nd")
def _pad(inputs: Inputs, result: Value, dim: int) -> Dims:
    from_end = len(result.dims) - 1 - dim
    if any(inputs["pad"].value[2 * from_end : 2 * from_end + 2]):
        raise Mixes("pads that dimension")
    return {0: dim}


def _spatial(inputs: Inputs, result: Value, dim: int) -> Dims:
    rank = next(int(digit) for digit in inputs.schema.name if digit.isdigit())
    return _leading(dim, len(result.dims) - rank)


@_RULES.register("cat stack")
def _join(inputs: Inputs, result: Value, dim: int) -> Dims:
    joined = inputs["dim"].value % len(result.dims)
    if dim == joined:
        raise Mixes("joins tensors along that dimension")
    return {0: dim - (dim > joined and inputs.schema.name == "aten::stack")}


@_RULES.register("embedding")
def _embedding(inputs: Inputs, result: Value, dim: int) -> Dims:
    return {1: dim} if dim < len(inputs[1].dims) else {0: 1}


@_RULES.register("index_select gather")
def _lookup(inputs: Inputs, result: Value, dim: int) -> Dims:
    is_gather = inputs.schema.name == "aten::gather"
    if dim == inputs["dim"].value % len(result.dims):
        return {2: dim if is_gather else 0}
    return {0: dim, 2: dim if is_gather else None}


@_RULES.register(HEADS_FIRST)
def _attention(inputs: Inputs, result: Value, dim: int) -> Dims:
    if dim == 3:
        return {2: 3}
    if dim < 2 and inputs[1].dims[dim] != result.dims[dim]:
        raise Mixes("shares keys between heads")
    masks = {
        index: _broadcast(inputs[index], result, dim)
        for index, name in enumerate(inputs.schema.arguments)
        if name in ("attn_mask", "attn_bias") and inputs[index].kind == "tensor"
    }
    return masks | ({0: 2} if dim == 2 else dict.fromkeys(range(3), dim))


@_RULES.register("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fused_layer(inputs: Inputs, result: Value, dim: int) -> Dims:
    if dim or inputs["mask"].kind == "tensor":
        raise Mixes(MIXES if dim else "takes a mask that cannot be split")
    return dict.fromkeys(range(3 if "query" in inputs.schema.arguments else 1), 0)


def operand_dims(op: Op, result: Value, dim: int) -> list[int | None]:
    """For each of the kernel's input tensors, its dimension that lines up with `dim` of the result."""
    inputs, schema = Inputs(op.call, op.synapse), op.call.schema
    name = family(schema.name)
    rule = _RULES.get(schema)
    if name in SHAPE_ONLY or not op.reads or name == "aten::lift_fresh":
        return [None] * len(op.reads)
    if is_elementwise(schema) or name in _COPIES:
        rule = _elementwise
    elif schema.name in FACTORS:
        rule = _product
    elif "reduction" in schema.tags:
        rule = _reduction
    elif any(word in name for word in ("pool", "upsample", "_pad")) and name[-1] != "_" and rule is None:
        rule = _spatial if "backward" not in name and any(map(str.isdigit, name)) else None
    if rule is None:
        raise Mixes("reorders values" if name in MOVEMENT else "may mix values along that dimension")
    dims = rule(inputs, result, dim)
    return [
        dims.get(index) if len(tensor.dims) > (dims.get(index) or 0) else None
        for index, value in enumerate(inputs)
        for tensor in value.tensors()
    ]


def depends_on_position(op: Op, result: Value, dim: int) -> bool:
    """Whether the kernel, asked for a shorter dimension, would start again from position zero."""
    name = family(op.name)
    if not op.reads or name in SHAPE_ONLY or name == "aten::lift_fresh":
        return name not in _UNIFORM
    last_two = dim >= len(result.dims) - 2
    return last_two and (
        name in ("aten::tril", "aten::triu") or Inputs(op.call).get("is_causal").value is True
    )


def attends(op: Op) -> bool:
    """Whether an operand that this kernel needs whole may be one that is also used in parts."""
    return op.synapse is not None
