"""Runs modules a few rows at a time, as a chunk plan says."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from jitcount.capture.base.describe import Layout, autocast_state, freeze, map_leaves, tensors_in
from jitcount.capture.base.patching import patched
from jitcount.capture.forward import Request, capture
from jitcount.errors import BadTypeError, ModelError, ValuesAbsentError, check_name
from jitcount.graph import Graph, TensorRef
from jitcount.memory.chunks import Chunk, ChunkError, Region, Slicing, slicing_of, split_region
from jitcount.sources import check_model, named_modules


class _Holder(nn.Module):
    """Lets a module's own forward be analysed while a chunked one stands in its place."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self._modules.update(module._modules.items())
        self._parameters.update(module._parameters.items())
        self.held = [module]
        self.forward = forward


def _sliced(arguments: dict[Any, Any], slicing: Slicing, start: int, size: int) -> dict[Any, Any]:
    parts = {key: arguments[key].narrow(dim, start, size) for key, dim in slicing.arguments.items()}
    return {**arguments, **parts}


def _unpack(arguments: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return positional, {key: value for key, value in arguments.items() if isinstance(key, str)}


def _scalars(graph: Graph) -> list[Any]:
    """The numbers that the arithmetic uses. They differ between lengths in `x / x.shape[1]`."""
    kernels = [
        op
        for op in graph.kernels
        if "pointwise" in op.call.schema.tags or op.name.endswith(("full", "full_like"))
    ]
    values = (value.value for op in kernels for value in op.call.inputs if value.kind == "constant")
    return sorted(
        {repr(value) for value in values if isinstance(value, (int, float)) and value not in (0, 1)}
    )


def _layout(graph: Graph, result: TensorRef, device: torch.device) -> Layout:
    made = (pair for op in graph.kernels for pair in zip(op.writes, op.call.output_tensors()))
    dtype = getattr(torch, [tensor.dtype_name for storage, tensor in made if storage is result.storage][-1])
    view = torch.empty_strided(result.shape, result.strides, dtype=dtype, device="meta")
    return Layout.of(torch.empty_like(view))._replace(device=device)


class _ChunkedForward:
    def __init__(self, module: nn.Module, chunk: Chunk) -> None:
        self._forward, self._chunk = module.forward, chunk
        self._holder = _Holder(module, module.forward)
        self._slicings: dict[Any, tuple[Slicing, dict[Any, Layout]] | None] = {}

    def _graph(self, arguments: dict[Any, Any]) -> Graph:
        stand_ins = map_leaves(arguments, Tensor, lambda tensor: torch.empty_like(tensor, device="meta"))
        try:
            return capture(
                Request(self._holder, *_unpack(stand_ins), engine="dispatch", tracer_warnings="none")
            ).graph
        except (ValuesAbsentError, ModelError) as error:
            raise ChunkError(f"{self._chunk.label()} cannot be chunked: {error}") from error

    def _find_slicing(self, arguments: dict[Any, Any]) -> tuple[Slicing, dict[Any, Layout]] | None:
        """Checks, without computing, that slices of these very arguments give slices of the result."""
        chunk, graph = self._chunk, self._graph(arguments)
        call = graph.module_calls[-1]
        if not call.outputs:
            raise ChunkError(f"{chunk.label()} cannot be chunked: it returns no tensor")
        split = split_region(graph, Region(call.start, call.stop, call.outputs[0], call), chunk)
        if split.length <= chunk.size:
            return None
        slicing = slicing_of(split, chunk)
        if _scalars(self._graph(_sliced(arguments, slicing, 0, chunk.size))) != _scalars(graph):
            raise ChunkError(
                f"{chunk.label()} cannot be chunked: it computes with the length of dimension {chunk.dim}"
            )
        device = arguments[next(iter(slicing.arguments))].device
        return slicing, {each.key: _layout(graph, each, device) for each in call.outputs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        no_hooks: dict[str, Any] = {"_global_forward_pre_hooks": {}, "_global_forward_hooks": {}}
        with _disable_current_modes(), patched(nn.modules.module, **no_hooks):
            conditions = (self._holder.held[0].training, autocast_state())
            key = (tuple(arguments), freeze(arguments.values(), []), conditions)
            if key not in self._slicings:
                self._slicings[key] = self._find_slicing(arguments)
        slicing = self._slicings[key]
        return self._forward(*args, **kwargs) if slicing is None else self._run(arguments, *slicing)

    def _run(self, arguments: dict[Any, Any], slicing: Slicing, layouts: dict[Any, Layout]) -> Any:
        wholes = {key: layout.empty() for key, layout in layouts.items()}
        for start in range(0, slicing.length, self._chunk.size):
            size = min(self._chunk.size, slicing.length - start)
            args, kwargs = _unpack(_sliced(arguments, slicing, start, size))
            result = self._gather(self._forward(*args, **kwargs), wholes, slicing, start)
        return result

    def _gather(self, part: Any, wholes: dict[Any, Tensor], slicing: Slicing, start: int) -> Any:
        """Copies one chunk's tensors into place, and returns its result with the whole ones instead."""
        if len(tensors_in(part)) != len(wholes):
            raise ChunkError(
                f"{self._chunk.label()} cannot be chunked: it returns tensors in nested containers"
            )
        items = (
            part if isinstance(part, Mapping) else dict(enumerate([part] if type(part) is Tensor else part))
        )
        for key, dim in slicing.outputs.items():
            wholes[key].narrow(dim, start, items[key].shape[dim]).copy_(items[key])
        if type(part) is Tensor:
            return wholes[0]
        if isinstance(part, (tuple, list)):
            return getattr(part, "_make", type(part))([wholes.get(i, each) for i, each in enumerate(part)])
        for key, whole in wholes.items():
            part[key] = whole
        return part


@contextmanager
def chunked(model: nn.Module, plan: Iterable[Chunk]) -> Iterator[nn.Module]:
    """Within the block, each of the plan's modules runs on slices of its arguments.

    A module for which that would change the result raises when it is called.
    """
    check_model(model)
    chunks, modules = [plan] if isinstance(plan, Chunk) else list(plan), named_modules(model)
    if not all(isinstance(chunk, Chunk) for chunk in chunks):
        raise BadTypeError("the plan must come from plan_chunks(), or be a list of Chunk objects")
    for index, chunk in enumerate(chunks):
        if not isinstance(chunk.region, str):
            raise ChunkError(f"only modules can be run in chunks, and not {chunk.label()}")
        inside = set(modules[check_name("module", chunk.region, modules)].modules())
        for other in chunks[:index] + chunks[index + 1 :]:
            if modules.get(other.region) in inside:
                raise ChunkError(f"the chunk regions overlap: {chunk.label()} and {other.label()}")
    with ExitStack() as stack:
        for chunk in chunks:
            module = modules[chunk.region]
            stack.enter_context(patched(module, forward=_ChunkedForward(module, chunk).__call__))
        yield model
