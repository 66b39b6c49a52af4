"""What a region would hold if it ran a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from jitcount.errors import BadTypeError, BadValueError, check_integer, module_label
from jitcount.graph import Graph, ModuleCall, Op, Storage, TensorRef
from jitcount.handles.ignored import SHAPE_ONLY
from jitcount.memory.axes import MIXES, Mixes, attends, depends_on_position, operand_dims
from jitcount.memory.lifetimes import Block, op_boundaries
from jitcount.values import Value


class ChunkError(BadValueError):
    """A region cannot be run in chunks as asked."""


@dataclass(frozen=True)
class Chunk:
    """Runs `region` `size` at a time along dimension `dim` of its output.

    The region is a module's name, or a `range` of the timeline's ops.
    """

    region: Any
    dim: int
    size: int

    def __post_init__(self) -> None:
        region = self.region
        if isinstance(region, (tuple, list)) and len(region) == 2:
            region = range(*(check_integer("an op's index", each, minimum=0) for each in region))
        if not isinstance(region, (str, range)):
            raise BadTypeError(f"a chunk's region is a module's name or a range of ops, not {region!r}")
        object.__setattr__(self, "region", region)
        object.__setattr__(self, "dim", check_integer("a chunk's dim", self.dim, minimum=None))
        object.__setattr__(self, "size", check_integer("a chunk's size", self.size))

    def label(self) -> str:
        region = self.region
        return module_label(region) if isinstance(region, str) else f"ops {region.start} to {region.stop - 1}"


class Region(NamedTuple):
    start: int  # kernels
    stop: int
    output: TensorRef
    call: ModuleCall | None


def regions_of(graph: Graph, chunk: Chunk) -> list[Region]:
    """One region for a range of ops, and one for each call of a module."""
    if isinstance(chunk.region, str):
        index = graph.module_index(chunk.region)
        calls = [call for call in graph.module_calls if graph.scopes[call.scope].module == index]
        if not calls or not all(call.outputs for call in calls):
            why = "returns no tensor" if calls else "was never called"
            raise ChunkError(f"{chunk.label()} cannot be chunked: it {why}")
        return [Region(call.start, call.stop, call.outputs[0], call) for call in calls]
    ops = chunk.region
    if ops.step != 1 or not 0 <= ops.start < ops.stop <= len(graph.ops):
        raise ChunkError(f"{ops} is no run of ops within the {len(graph.ops)} of this timeline")
    boundaries = op_boundaries(graph)
    start, stop = boundaries[ops.start], boundaries[ops.stop]
    for op in reversed(graph.kernels[start:stop]):
        if op.writes:
            tensor = op.call.output_tensors()[0]
            return [
                Region(start, stop, TensorRef(0, op.writes[0], 0, tensor.dims, tensor.strides or ()), None)
            ]
    raise ChunkError(f"{chunk.label()} cannot be chunked: they make no tensor")


def _locate(shape: Sequence[int], strides: Sequence[int], step: int, length: int) -> tuple[int, int] | None:
    """The dimension of a view that covers a storage's axis, and how many of its rows one position spans."""
    for dim, (size, stride) in enumerate(zip(shape, strides)):
        if size > 1 and stride and step % stride == 0 and size % (step // stride * length) == 0:
            return dim, step // stride
    return None


@dataclass
class Split:
    """A dimension of a region's output, followed back to the region's inputs.

    It is kept by storage, as the step in elements between two positions, so views need no rule.
    """

    region: Region
    length: int
    steps: dict[Storage, int] = field(default_factory=dict)  # of what the region makes
    # What it reads from outside: by storage and offset, the steps that it is split by; 0 is whole.
    inputs: dict[tuple[Storage, int], set[int]] = field(default_factory=dict)
    # Why calling the module on slices of its arguments would not give this result.
    obstacle: str | None = None

    def made_inside(self, storage: Storage) -> bool:
        return storage.born is not None and storage.born >= self.region.start

    def escapes(self, storage: Storage) -> bool:
        region = self.region
        returned = region.call.outputs if region.call else [region.output]
        return (
            storage.freed is None
            or storage.freed > region.stop
            or any(storage is each.storage for each in returned)
        )

    def apply(self, blocks: dict[Storage, Block], kernels: Sequence[Op], size: int) -> list[Block]:
        """Changes the blocks to what a chunked run holds, and returns the blocks that it adds."""
        start, stop, rows = self.region.start, self.region.stop, min(size, self.length)
        pieces = []
        if rows == self.length:
            return []
        for storage in self.steps.keys() & blocks.keys():
            block = blocks[storage]
            piece = block._replace(nbytes=block.nbytes * rows // self.length)
            if self.escapes(storage):
                blocks[storage] = block._replace(start=start)
                pieces.append(piece._replace(stop=stop))
            else:
                blocks[storage] = piece
        for storage in {each for op in kernels[start:stop] for each in op.reads} & blocks.keys():
            if not self.made_inside(storage) and blocks[storage].stop < stop:
                blocks[storage] = blocks[storage]._replace(stop=stop)
        return pieces

    def dim_of(self, tensor: TensorRef, step: int) -> int | None:
        """The dimension of a module's argument or result that is exactly the split one."""
        place = _locate(tensor.shape, tensor.strides, step, self.length)
        return place[0] if place and tensor.shape[place[0]] == self.length else None


class _Follower:
    def __init__(self, graph: Graph, region: Region, dim: int) -> None:
        self._graph = graph
        self.split = Split(region, region.output.shape[dim])
        # For what is needed whole: the kernel to blame, if the same tensor is also needed in parts.
        self._whole: dict[Any, Op] = {}
        self._beside: set[Op] = set()  # kernels that feed something other than the output
        self._need(region.output.storage, region.output.offset, region.output.strides[dim], None)

    def _name(self, op: Op) -> str:
        traced = next((top.name for top in self._graph.ops if op in (top.children or ())), op.name)
        kernel = f" (kernel {op.name})" if traced != op.name else ""
        return f"{traced}{kernel} in {module_label(self._graph.module_of(op).name)}"

    def _need(self, storage: Storage, offset: int, step: int, blame: Op | None) -> None:
        split = self.split
        inside = split.made_inside(storage)
        if not inside:
            split.inputs.setdefault((storage, offset), set()).add(step)
        elif step and split.steps.setdefault(storage, step) != step and blame is not None:
            self._whole.setdefault(storage, blame)
        if not step and blame is not None:
            key = storage if inside else (storage, offset)
            if key not in self._whole or attends(self._whole[key]):
                self._whole[key] = blame

    def _settle_conflict(self, blame: Op) -> None:
        """Attention may keep keys whole while it splits queries. Anything else mixes values."""
        if blame in self._beside:
            raise Mixes(f"{self._name(blame)} needs a split tensor whole, for a result beside the output")
        if not attends(blame):
            raise Mixes(f"{self._name(blame)} {MIXES}")
        self.split.obstacle = f"{self._name(blame)} needs the same tensor whole and in parts"

    def follow(self) -> Split:
        split = self.split
        for op in reversed(self._graph.kernels[split.region.start : split.region.stop]):
            if "view" not in op.call.schema.tags or op.name == "aten::lift_fresh":
                self._visit(op)
        for key, steps in split.inputs.items():
            if len(steps) > 1 and key in self._whole:
                self._settle_conflict(self._whole[key])
        return split

    def _visit(self, op: Op) -> None:
        split = self.split
        results = list(zip(op.writes, op.call.output_tensors()))
        for storage, _ in results:
            if storage in split.steps and storage in self._whole:
                self._settle_conflict(self._whole[storage])
                del split.steps[storage]
        carried = [(tensor, step) for storage, tensor in results if (step := self._step(storage))]
        if not carried:
            self._visit_whole(op)
            return
        tensor, step = carried[0]
        place = _locate(tensor.dims, tensor.strides or (), step, split.length)
        if place is None:
            raise Mixes(f"{self._name(op)} makes a tensor in which that dimension is shifted, cut or split")
        dim, rows = place
        try:
            dims = operand_dims(op, tensor, dim)
        except Mixes as reason:
            raise Mixes(f"{self._name(op)} {reason}") from None
        if depends_on_position(op, tensor, dim):
            split.obstacle = f"{self._name(op)} depends on the position along that dimension"
        for storage, sibling in results:  # statistics and indices, which shrink with the result
            if (
                split.made_inside(storage)
                and sibling.dims[: dim + 1] == tensor.dims[: dim + 1]
                and sibling.strides
            ):
                split.steps.setdefault(storage, sibling.strides[dim] * rows)
        for storage, offset, operand, own in self._operands(op, dims):
            self._need(
                storage, offset, 0 if own is None or not operand.strides else operand.strides[own] * rows, op
            )

    def _step(self, storage: Storage) -> int:
        if self.split.made_inside(storage):
            return self.split.steps.get(storage, 0)
        return max(
            (max(steps) for (each, _), steps in self.split.inputs.items() if each is storage), default=0
        )

    @staticmethod
    def _operands(op: Op, dims: Sequence[int | None]) -> Iterator[tuple[Storage, int, Value, int | None]]:
        if op.name in SHAPE_ONLY or op.name == "aten::lift_fresh":
            return iter(())
        return zip(op.reads, op.offsets, op.call.input_tensors(), dims)

    def _visit_whole(self, op: Op) -> None:
        split = self.split
        blame = next((self._whole[storage] for storage in op.writes if storage in self._whole), None)
        has_effect = not op.writes or any(
            split.escapes(each) or not split.made_inside(each) for each in op.writes
        )
        if blame is None and not has_effect:
            return  # its result is discarded
        if blame is None:
            self._beside.add(op)
        # The op that collapses the dimension explains a refusal better than the one that uses its result.
        collapses = "reduction" in op.call.schema.tags and not (blame and attends(blame))
        for storage, offset, _, _ in self._operands(op, [None] * len(op.reads)):
            self._need(storage, offset, 0, op if collapses or blame is None else blame)


def split_region(graph: Graph, region: Region, chunk: Chunk) -> Split:
    shape = region.output.shape
    if not -len(shape) <= chunk.dim < len(shape) or len(region.output.strides) != len(shape):
        raise ChunkError(
            f"{chunk.label()} has an output of shape {shape}, which has no dimension {chunk.dim}"
        )
    if shape[chunk.dim] <= 1:
        return Split(region, shape[chunk.dim])
    try:
        return _Follower(graph, region, chunk.dim).follow()
    except Mixes as reason:
        raise ChunkError(f"{chunk.label()} cannot be chunked along dimension {chunk.dim}: {reason}") from None


def apply_chunks(graph: Graph, blocks: dict[Storage, Block], chunks: Sequence[Chunk]) -> list[Block]:
    placed = sorted(
        ((region, chunk) for chunk in chunks for region in regions_of(graph, chunk)), key=lambda p: p[0][:2]
    )
    for (first, one), (second, other) in pairwise(placed):
        if second.start < first.stop:
            raise ChunkError(f"the chunk regions overlap: {one.label()} and {other.label()}")
    blocks, pieces = dict(blocks), []
    for region, chunk in placed:
        split = split_region(graph, region, chunk)
        if graph.run.recorded and (kept := _kept_for_backward(graph, split)):
            raise ChunkError(
                f"{chunk.label()} cannot be chunked: {kept} reads its tensors in the backward pass"
            )
        pieces += split.apply(blocks, graph.kernels, chunk.size)
    return [*blocks.values(), *pieces]


def _kept_for_backward(graph: Graph, split: Split) -> str | None:
    later = graph.kernels[split.region.stop :]
    return next(
        (op.name for op in later if op.phase == "backward" and split.steps.keys() & set(op.reads)), None
    )


class Slicing(NamedTuple):
    """How to call a module on slices: the dimension of each argument and result, by position or keyword."""

    arguments: dict[int | str, int]
    outputs: dict[int | str, int]
    length: int


def slicing_of(split: Split, chunk: Chunk) -> Slicing:
    """Raises unless the module, called on slices of its arguments, gives slices of its results."""
    call = split.region.call

    def refuse(reason: str) -> ChunkError:
        return ChunkError(f"{chunk.label()} cannot be run on slices along dimension {chunk.dim}: {reason}")

    if call is None or split.obstacle:
        raise refuse(split.obstacle or "only modules can")
    needs: dict[int | str, set[int | None]] = {}
    for (storage, offset), steps in split.inputs.items():
        given = [each for each in call.arguments if each.storage is storage]
        given = [each for each in given if each.offset == offset] or given
        if any(steps) and not given:
            raise refuse("it holds a tensor of its own, such as a position table, that has that dimension")
        for argument in given:
            dims = {split.dim_of(argument, step) if step else None for step in steps}
            if any(steps) and dims == {None}:
                raise refuse("that dimension is merged from, or cut out of, its argument's")
            needs.setdefault(argument.key, set()).update(dims)
    if any(len(dims) > 1 for dims in needs.values()):
        raise refuse("it needs an argument both whole and in parts")
    arguments = {key: dim for key, dims in needs.items() for dim in dims if dim is not None}
    outputs = {each.key: split.dim_of(each, split.steps.get(each.storage, 0) or -1) for each in call.outputs}
    returned = {each.storage for each in call.outputs}
    if not arguments or None in outputs.values() or not returned <= split.steps.keys():
        raise refuse("not every result is a new tensor that follows an argument along that dimension")
    if any(split.escapes(storage) and storage not in returned for storage in split.steps):
        raise refuse("it keeps a tensor that has that dimension, such as a cache")
    return Slicing(arguments, outputs, split.length)  # type: ignore[arg-type]
