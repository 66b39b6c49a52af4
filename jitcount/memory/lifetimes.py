"""When each allocation is live, counted in kernels."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from jitcount.counting.pricing import is_free
from jitcount.graph import Graph, Op, Storage, walk
from jitcount.handles.ignored import SHAPE_ONLY
from jitcount.values import Value

LIFETIMES = ("eager", "last_use")


class Block(NamedTuple):
    """Bytes that are live during the kernels in range(start, stop)."""

    start: int
    stop: int  # past the number of kernels if it outlives the run
    nbytes: int
    storage: Storage
    maker: Op
    tensor: Value


def find_blocks(graph: Graph, lifetime: str) -> dict[Storage, Block]:
    kernels, blocks = graph.kernels, {}
    last_use: dict[Storage, int] = {}
    for index, op in enumerate(kernels):
        if lifetime == "last_use" and (op.name == "aten::_local_scalar_dense" or not is_free(op)):
            used = op.writes if op.name in SHAPE_ONLY else (*op.reads, *op.writes)
            last_use.update(dict.fromkeys(used, index))
        for position, storage in enumerate(op.writes):
            if storage.born is not None and storage not in blocks and storage.nbytes:
                stop = len(kernels) + 1 if storage.freed is None else storage.freed
                tensor = op.call.output_tensors()[position]
                blocks[storage] = Block(storage.born, stop, storage.nbytes, storage, op, tensor)
    if lifetime == "last_use":
        for storage, block in blocks.items():
            if storage.freed is not None:
                blocks[storage] = block._replace(stop=min(block.stop, last_use.get(storage, block.start) + 1))
    return blocks


def live_bytes(blocks: Iterable[Block], start: int, stop: int, after: bool = False) -> list[int]:
    """Bytes during each of these kernels, or after it, when what it was the last to use has gone."""
    changes = [0] * (stop - start + 1)
    for block in blocks:
        first, last = max(block.start, start), min(block.stop - after, stop)
        if first < last:
            changes[first - start] += block.nbytes
            changes[last - start] -= block.nbytes
    return list(accumulate(changes[:-1]))


def op_boundaries(graph: Graph) -> list[int]:
    """Op i ran the kernels from boundary i up to boundary i + 1."""
    sizes = (sum(inner.children is None for inner in walk([op])) for op in graph.ops)
    return list(accumulate(sizes, initial=0))
