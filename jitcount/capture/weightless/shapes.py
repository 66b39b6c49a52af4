"""Predicts the layouts of a kernel's results without running it at full size.

Meta kernels get shapes right but often not strides, and strides decide which later ops copy. So
strides and dtypes come from the real kernel, run on miniatures that are laid out like its operands.
"""

from __future__ import annotations

import mmap
import sys
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jitcount.capture.base.describe import Layout, is_ordinary, map_leaves, tensors_in
from jitcount.capture.base.facts import KernelFacts
from jitcount.capture.base.patching import shares_memory, storage_of
from jitcount.graph import Call, Inputs
from jitcount.handles.attention import HEADS_FIRST
from jitcount.handles.contractions import convolved_side
from jitcount.handles.elementwise import is_elementwise
from jitcount.handles.registry import family, names

_LIKE_ELEMENTWISE = names("_to_copy copy fill zero")
_SAME_SHAPE = names("_softmax _log_softmax _safe_softmax cumsum cumprod tril triu flip roll")
# The meta kernel gives the shapes, and miniatures give the rest.
_MINIATURE = names(
    HEADS_FIRST
    + """
    mm addmm bmm baddbmm mv addmv dot _int_mm _addmm_activation cat stack embedding index index_select gather
    native_batch_norm cudnn_batch_norm native_layer_norm native_group_norm _fused_rms_norm index_put
    index_copy index_add scatter scatter_add sort _weight_norm_interface
    """
)
# The meta kernel is right about strides too.
_META = names(
    """
    max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d upsample_nearest2d
    upsample_bilinear2d upsample_bicubic2d constant_pad_nd repeat topk _scaled_mm
    """
)
_FAST_PATHS = names("_native_multi_head_attention _transformer_encoder_layer_fwd")
_DIVISIONS = names("div floor_divide remainder fmod")  # on integers they refuse zeros
_LARGEST_TRIAL_WITHOUT_WEIGHTS = 1 << 28
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class SameAsOperand(int):
    """In a prediction: the result is this one of the call's tensors."""


class Oversized(NamedTuple):
    """In a prediction: a result at the start of a larger allocation, as the mean of a loss is."""

    layout: Layout
    elements: int

    def placeholder(self) -> Tensor:
        memory = placeholder(self.layout._replace(shape=(self.elements,), strides=(1,)))
        return memory.as_strided(self.layout.shape, self.layout.strides)


class NoShapeRule(Exception):
    pass


def predict(facts: KernelFacts, has_meta_tensors: bool) -> Any:
    """The call's result, with a `Layout` or an `SameAsOperand` in place of each tensor."""
    name, layouts = family(facts.schema.name), _layouts(facts.template)
    if not name.startswith("aten::"):
        return _from_meta(facts, layouts)
    if name == "aten::convolution":
        return _convolution(*facts.template[0])
    if name == "aten::_grouped_mm" and (product := _grouped_product(facts)):
        return product
    if name in _FAST_PATHS and (result := _fast_path(facts, layouts[0])):
        return result
    if name in _META:
        return _from_meta(facts, layouts)
    if not facts.schema.outs and all(0 not in layout.shape for layout in layouts):
        shapes: Any = None
        if is_elementwise(facts.schema) or name in _LIKE_ELEMENTWISE or name in _SAME_SHAPE:
            shapes = [np.broadcast_shapes(*(layout.shape for layout in layouts))]
            if facts.written and shapes[0] != layouts[0].shape:
                raise ValueError(f"a result of shape {shapes[0]} does not fit into {layouts[0].shape}")
        elif name in _MINIATURE or "reduction" in facts.schema.tags:
            shapes = [tuple(result.shape) for result in tensors_in(_run(facts, _on_meta)[0])]
        if shapes is not None:
            try:
                return _from_miniatures(facts, shapes)
            except Exception:  # a layout or a kernel that does not shrink; the full size settles it
                pass
    size = sum(prod(layout.shape) * layout.dtype.itemsize for layout in layouts)
    if has_meta_tensors and size > _LARGEST_TRIAL_WITHOUT_WEIGHTS:
        return _from_meta(facts, layouts)
    try:
        return _as_prediction(*_run(facts, _zeros), Layout.of)
    except Exception as error:
        raise NoShapeRule(str(error)) from error


def _layouts(template: Any) -> list[Layout]:
    found: list[Layout] = []
    map_leaves(template, Layout, found.append)
    return found


def _real_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "meta" else device


def _zeros(layout: Layout) -> Tensor:
    tensor = layout.empty(_real_device(layout.device))
    storage_of(tensor).fill_(0)
    return tensor


def _on_meta(layout: Layout) -> Tensor:
    return layout.empty("meta")


def _run(facts: KernelFacts, make: Any, adapt: Any = None) -> tuple[Any, list[Tensor]]:
    args, kwargs = map_leaves(facts.template, Layout, make)
    operands = tensors_in((args, kwargs))
    before = list(map(Layout.of, operands))
    result = facts.func(*(adapt(facts, list(args)) if adapt else args), **kwargs)
    if before != list(map(Layout.of, operands)):
        raise NoShapeRule("it resizes an argument")
    return result, operands


def _as_prediction(result: Any, operands: list[Tensor], layout_of: Any) -> Any:
    def predict_leaf(item: Any) -> Any:
        if not isinstance(item, Tensor) or not is_ordinary(item):
            raise NoShapeRule("it returns more than plain tensors")
        for index, operand in enumerate(operands):
            if item is operand:
                return SameAsOperand(index)
            if shares_memory(item, operand) and item.numel():
                raise NoShapeRule("it returns a view that its schema does not declare")
        layout, elements = layout_of(item), storage_of(item).nbytes() // item.element_size()
        if item.storage_offset() or (elements != item.numel() and layout.shape != item.shape):
            raise NoShapeRule("its result lies somewhere in a larger allocation")
        return layout if elements == item.numel() else Oversized(layout, elements)

    return map_leaves(result, (Tensor, int, float, complex), predict_leaf)


def _from_meta(facts: KernelFacts, layouts: list[Layout]) -> Any:
    device = _real_device(max(layouts, key=lambda layout: len(layout.shape) > 0).device)
    try:
        result, operands = _run(facts, _on_meta)
    except Exception as error:
        raise NoShapeRule(str(error)) from error
    return _as_prediction(result, operands, lambda tensor: Layout.of(tensor)._replace(device=device))


def _convolution(source: Layout, weight: Layout, bias: Layout | None, *settings: Any) -> Layout:
    stride, padding, dilation, transposed, extra, groups = settings
    device = _real_device(source.device)
    if any(
        (each.dtype, _real_device(each.device)) != (source.dtype, device) for each in (weight, bias or weight)
    ):
        raise ValueError(f"input ({source.dtype}) and weight ({weight.dtype}) differ in dtype or device")
    rank = len(weight.shape) - 2
    stride, padding, dilation, extra = ((each * rank)[:rank] for each in (stride, padding, dilation, extra))
    tensors: list[Any] = [
        each and placeholder(each._replace(device=device)) for each in (source, weight, bias)
    ]
    backend = torch._C._select_conv_backend(*tensors, *settings)
    axes = zip(source.shape[2:], weight.shape[2:], stride, padding, dilation, extra)
    sides = [
        convolved_side(side, taps, step, pad, gap, more, transposed)
        for side, taps, step, pad, gap, more in axes
    ]
    shape = [source.shape[0], weight.shape[1] * groups if transposed else weight.shape[0], *sides]
    if rank == 1:  # torch runs it as a 2-D convolution of height 1, on a contiguous input
        dense = source.empty("meta").contiguous()
        tensors[:2] = (
            placeholder(Layout.of(dense)._replace(device=device)).unsqueeze(2),
            tensors[1].unsqueeze(2),
        )
        shape.insert(2, 1)
    order = torch._C._conv_determine_backend_memory_format(tensors[0], tensors[1], backend)
    out = torch.empty(shape, dtype=source.dtype, device="meta", memory_format=order)
    return Layout.of(out.squeeze(2) if rank == 1 else out)._replace(device=device)


def _grouped_product(facts: KernelFacts) -> Layout | None:
    """Rows routed to experts. The meta kernel takes only half precision, and a trial would be large."""
    rows, experts = facts.template[0][:2]
    is_routed = (len(rows.shape), len(experts.shape)) == (2, 3)
    fits = is_routed and rows.dtype == experts.dtype and rows.shape[1] == experts.shape[1]
    if not fits or facts.inputs[-1].value is not None or experts.shape[2] * rows.dtype.itemsize % 16:
        return None
    return Layout(
        (rows.shape[0], experts.shape[2]), (experts.shape[2], 1), rows.dtype, _real_device(rows.device)
    )


def _fast_path(facts: KernelFacts, source: Layout) -> Any:
    """The usual case of a fused transformer layer, whose result is laid out like its input."""
    inputs = Inputs(Call(facts.schema, facts.inputs, ()))
    is_dense = source.strides == torch.empty(source.shape, device="meta").stride() and min(source.shape) > 0
    fits = source.shape[-1] == inputs["embed_dim"].value and inputs["qkv_weight"].dtype == source.dtype
    if not is_dense or not fits or inputs["mask"].kind == "tensor" or inputs.get("need_weights").value:
        return None
    result = source._replace(device=_real_device(source.device))
    return (result, None) if "query" in facts.schema.arguments else result


def _shrink(layout: Layout) -> Tensor:
    """A tensor with at most two elements a side, and the same order, gaps and broadcasts."""
    marks, extent, small = {0: 0, 1: 1}, 1, 1
    walked = sorted(
        (stride, size) for size, stride in zip(layout.shape, layout.strides) if size > 1 and stride
    )
    for stride, size in walked:
        if stride < extent:
            raise NoShapeRule("its elements overlap")
        small *= 1 if stride == extent else 2
        marks[stride], extent = small, stride * size
        marks[extent] = small = small * 2
    strides = tuple(marks[stride] for stride in layout.strides)
    shape = tuple(min(size, 2) for size in layout.shape)
    return _zeros(layout._replace(shape=shape, strides=strides))


def _grow(small: Tensor, shape: tuple[int, ...]) -> Layout:
    layout = Layout.of(small)
    if 0 in layout.shape:  # such as batch statistics in eval mode, which only the meta kernel makes
        return layout
    if [size > 1 for size in layout.shape] != [size > 1 for size in shape]:
        raise NoShapeRule("its result does not shrink with its operands")
    marks, extent = {1: 1}, 1
    for stride, small_size, size in sorted(zip(layout.strides, layout.shape, shape)):
        if size > 1:
            extent *= size
            marks[stride * small_size] = extent
    return layout._replace(shape=shape, strides=tuple(marks[stride] for stride in layout.strides))


def _shrink_sizes(facts: KernelFacts, args: list[Any]) -> list[Any]:
    """Makes the arguments that repeat an operand's size agree with its miniature."""
    if "normalized_shape" in facts.schema.arguments:
        args[1] = [min(size, 2) for size in args[1]]
    elif facts.schema.name == "aten::native_group_norm":
        batch, channels, *sides = args[0].shape
        args[3:7] = batch, channels, prod(sides), min(args[6], 2)
    elif family(facts.schema.name) in _DIVISIONS:
        for tensor in tensors_in(args):
            storage_of(tensor).fill_(1)
    return args


def _from_miniatures(facts: KernelFacts, shapes: list[tuple[int, ...]]) -> Any:
    result, operands = _run(facts, _shrink, _shrink_sizes)
    results = tensors_in(result)
    by_result = dict(
        zip(map(id, results), shapes * len(results) if len(shapes) == 1 else shapes, strict=True)
    )
    return _as_prediction(result, operands, lambda small: _grow(small, by_result[id(small)]))


def placeholder(layout: Layout) -> Tensor:
    """A tensor whose memory is never touched, so that on a CPU it takes only address space."""
    try:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
    except RuntimeError:
        if layout.device.type != "cpu" or sys.platform != "linux":
            raise
    # Linux refuses one allocation larger than the machine's memory, unless told to reserve none.
    length = prod(layout.shape) * layout.dtype.itemsize
    pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = storage_of(torch.frombuffer(pages, dtype=torch.uint8))
    return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.strides)
