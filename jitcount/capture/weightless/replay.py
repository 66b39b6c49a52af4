"""Works out, after the fact, the values that a weightless run skipped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from jitcount.capture.base.describe import Layout, is_strided, map_leaves, tensors_in
from jitcount.capture.base.facts import KernelFacts
from jitcount.capture.base.patching import storage_of
from jitcount.capture.base.snapshot import TorchRandomState
from jitcount.graph import Op, Storage
from jitcount.values import Value


class Step(Struct, gc=False):
    facts: KernelFacts
    op: Op
    random_state: TorchRandomState | None


class LayoutMismatch(Exception):
    """A kernel's real result is not laid out as predicted."""


def _matches(tensor: Tensor, value: Value) -> bool:
    strides = zip(value.dims, tensor.stride(), value.strides or ())
    same_strides = all(real == predicted for size, real, predicted in strides if size > 1)
    return tuple(tensor.shape) == value.shape and (same_strides or not tensor.numel())


def replay(
    steps: Sequence[Step], original: Callable[[Storage], Any], wanted: Collection[Storage]
) -> dict[Storage, Any]:
    """Runs the steps on memory of their own, and returns what the wanted storages hold at the end."""
    last_use = {each: i for i, step in enumerate(steps) for each in (*step.op.reads, *step.op.writes)}
    memory: dict[Storage, Any] = {}
    present_state = TorchRandomState()
    try:
        for index, step in enumerate(steps):
            _run(step, memory, original)
            for storage in (*step.op.reads, *step.op.writes):
                if last_use[storage] == index and storage not in wanted:
                    memory.pop(storage, None)
    finally:
        present_state.restore()
    return memory


def _run(step: Step, memory: dict[Storage, Any], original: Callable[[Storage], Any]) -> None:
    facts, op, random_state = step.facts, step.op, step.random_state
    for storage in (op.reads[index] for index in facts.written):
        if storage not in memory:
            memory[storage] = original(storage).clone()
    places = zip(op.reads, op.offsets)

    def rebuild(layout: Layout) -> Tensor:
        storage, offset = next(places)
        data = memory[storage] if storage in memory else original(storage)
        empty = torch.empty(0, dtype=layout.dtype, device=layout.device)
        return empty.set_(data, offset, layout.shape, layout.strides)

    args, kwargs = map_leaves(facts.template, Layout, rebuild)
    if random_state is not None:
        random_state.restore()
    results = tensors_in(facts.func(*args, **kwargs))
    for tensor, value, storage in zip(results, op.call.output_tensors(), op.writes):
        if storage not in op.reads and is_strided(tensor):
            if not _matches(tensor, value) or (tensor.storage_offset() and tensor.numel()):
                raise LayoutMismatch(op.name)
            memory[storage] = storage_of(tensor)
