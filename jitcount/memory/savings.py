"""The allocations of a run, had some of its regions been run in chunks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from jitcount.graph import Graph, Storage
from jitcount.memory.chunks import Chunk, ChunkError
from jitcount.memory.lifetimes import Block
from jitcount.memory.regions import Region, regions_of
from jitcount.memory.splits import Split, split_region


def apply_chunks(graph: Graph, blocks: dict[Storage, Block], chunks: Sequence[Chunk]) -> list[Block]:
    """The blocks of the chunked run, from those of the plain one, which are left as they are."""
    blocks = dict(blocks)
    added: list[Block] = []
    for region, chunk in _disjoint_regions(graph, chunks):
        split = split_region(graph, region, chunk)
        if graph.run.recorded:
            _check_unused_by_backward(graph, split, chunk)
        added += split.apply(blocks, graph.kernels, chunk.size)
    return [*blocks.values(), *added]


def _disjoint_regions(graph: Graph, chunks: Sequence[Chunk]) -> list[tuple[Region, Chunk]]:
    """Each region with its chunk, in the order of the run."""
    regions = [(region, chunk) for chunk in chunks for region in regions_of(graph, chunk)]
    regions.sort(key=lambda pair: (pair[0].start, pair[0].stop))
    for (earlier, earlier_chunk), (later, later_chunk) in pairwise(regions):
        if later.start < earlier.stop:
            raise ChunkError(f"the chunk regions overlap: {earlier_chunk.label()} and {later_chunk.label()}")
    return regions


def _check_unused_by_backward(graph: Graph, split: Split, chunk: Chunk) -> None:
    """Autograd would keep every chunk's tensors, so nothing would be saved."""
    for kernel in graph.kernels[split.region.stop :]:
        if kernel.phase == "backward" and any(storage in split.steps for storage in kernel.reads):
            raise ChunkError(
                f"{chunk.label()} cannot be chunked: {kernel.name} reads its tensors in the backward pass"
            )
