"""Reduces the values that enter a contraction to a few exact counts, and keeps nothing else."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jitcount.capture.base.describe import is_ordinary, is_strided
from jitcount.capture.base.facts import KernelFacts
from jitcount.capture.base.storages import FROM_INPUT, FROM_PARAMETER, Tracked
from jitcount.errors import BadTypeError
from jitcount.graph import Activity, Spikes, Synapse
from jitcount.handles.contractions import CONVOLUTIONS, FACTORS, convolved_side

Flags = NDArray[np.bool_]
Bits = NDArray[np.uint8]
_NUMPY_DTYPES = {torch.float32, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_BLOCK = 1 << 16  # elements tested at once: they stay in cache, and a dense input fails early


class ActivityOptions(NamedTuple):
    """Which counts to take beside SynOps. Each costs passes over the data."""

    effective: bool = True  # NeuroBench's, which must look at every input and weight
    crossbar_sizes: tuple[int, ...] | None = None  # None: all of them


def _as_array(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach()
    if not is_ordinary(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.where(tensor.imag == 0, tensor.real, 2.0)
    if tensor.dtype not in _NUMPY_DTYPES:
        tensor = tensor.float()
    # Not .numpy(), which would leave the user's storage unable to resize.
    return np.from_dlpack(tensor.cpu().resolve_neg())


def _spike_flags(values: NDArray[Any], signed: bool = False) -> Flags | None:
    """Where the values are not zero, if all of them are 0 or 1 (or -1, when signed)."""
    if values.dtype == np.bool_:
        return values
    flat = values.reshape(-1)
    flags = np.empty(flat.shape, np.bool_)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        ones = np.equal(np.abs(block) if signed else block, 1, out=flags[start : start + _BLOCK])
        if np.count_nonzero(ones) != np.count_nonzero(block != 0):
            return None
    return flags.reshape(values.shape)


def is_binary_tensor(tensor: Tensor) -> bool:
    """Whether the tensor is bool, or holds only 0 and 1: what jitcount takes for spikes."""
    if not isinstance(tensor, Tensor):
        raise BadTypeError(f"is_binary_tensor takes a tensor, not {type(tensor).__name__}")
    return _spike_flags(_as_array(tensor)) is not None


def observe_synapse(
    facts: KernelFacts,
    args: Any,
    tensors: list[Tensor],
    inputs: list[Tracked],
    offsets: list[int],
    wanted: ActivityOptions | None,
) -> Synapse:
    name = facts.schema.name
    if name in CONVOLUTIONS:
        synapse = Synapse(1, (inputs[1].weight_number, offsets[1]))
        synapse.activity = _convolution(args, wanted) if wanted else None
    elif name in FACTORS and not any(tensor.is_nested for tensor in tensors):
        left, right = FACTORS[name]
        ranks = [_weight_rank(inputs[index]) for index in (left, right)]
        weight = None if not any(ranks) else left if ranks[0] > ranks[1] else right
        synapse = Synapse(
            weight, (0, 0) if weight is None else (inputs[weight].weight_number, offsets[weight])
        )
        if wanted:
            synapse.activity = _product(
                args[left], args[right], None if weight is None else weight == right, wanted
            )
    else:
        synapse = Synapse()
        if wanted and not _spikes_may_enter(facts, args, tensors):
            synapse.activity = Activity(spiking=False)
    return synapse


def _weight_rank(tracked: Tracked) -> int:
    return 0 if tracked.derived_from & FROM_INPUT else 2 if tracked.derived_from & FROM_PARAMETER else 1


def _spikes_may_enter(facts: KernelFacts, args: Any, tensors: list[Tensor]) -> bool:
    """For a fused kernel: whether an operand that it multiplies is spiking."""
    named = dict(zip(facts.schema.arguments, args))
    operands = [named[name] for name in ("query", "key", "value", "input") if name in named] or tensors[:1]
    return any(each.is_nested or is_binary_tensor(each) for each in operands) or facts.schema.name.startswith(
        "sj_"
    )


def _patches_by_size(reached: Bits, only: tuple[int, ...] | None) -> list[int]:
    """For each crossbar size from 1 up: the (site, tile) pairs with a spike.

    `reached` is (group, channel, sites as bits). `spans[:, c]` is the OR over `width` channels from c
    on, so any tile of a size between width and 2 * width is the OR of two of its rows.
    """
    groups, channels, length = reached.shape
    if only is not None and channels:
        counts = [0] * channels
        for size in {min(each, channels) for each in (*only, channels)}:
            tiles = (
                np.bitwise_or.reduce(reached[:, at : at + size], axis=1) for at in range(0, channels, size)
            )
            counts[size - 1] = sum(int(np.bitwise_count(tile).sum()) for tile in tiles)
        return counts
    packed = np.zeros((groups, 2 * channels, -(-length // 8) * 8), np.uint8)
    packed[:, :channels, :length] = reached
    spans = packed.view(np.uint64)
    counts = []
    width = 1
    while width <= channels:
        sizes = np.arange(width, min(2 * width, channels + 1))
        tiles = -(-channels // sizes)
        firsts = np.cumsum(tiles) - tiles
        size_of_tile = np.repeat(sizes, tiles)
        starts = (np.arange(len(size_of_tile)) - np.repeat(firsts, tiles)) * size_of_tile
        active = spans[:, starts] | spans[:, starts + size_of_tile - width]
        by_tile = np.bitwise_count(active).sum(axis=(0, 2), dtype=_wide_enough(8 * groups * length))
        counts += np.add.reduceat(by_tile, firsts, dtype=np.int64).tolist()
        spans[:, :channels] |= spans[:, width : channels + width]
        width *= 2
    return counts


def _wide_enough(most: int) -> Any:
    return np.uint16 if most < 1 << 16 else np.int64


def _tap_slices(size: int, out: int, taps: int, stride: int, pad: int, gap: int) -> list[tuple[slice, slice]]:
    """For each tap along one axis: the outputs whose tap is no padding, and the inputs that they meet."""
    pairs = []
    for shift in range(-pad, taps * gap - pad, gap):
        first = max(0, -(shift // stride))
        stop = max(first, min(out, (size - 1 - shift) // stride + 1))
        start = first * stride + shift
        pairs.append((slice(first, stop), slice(start, start + (stop - first) * stride, stride)))
    return pairs


def _convolution(args: Any, wanted: ActivityOptions) -> Activity:
    source, weight, _, stride, padding, dilation, transposed, extra, groups = args[:9]
    values, kernel = _as_array(source), tuple(weight.shape[2:])
    stride, padding, dilation, extra = (
        (list(each) * 3)[: len(kernel)] for each in (stride, padding, dilation, extra)
    )
    sides, axes = [], []
    for size, taps, step, pad, gap, more in zip(values.shape[2:], kernel, stride, padding, dilation, extra):
        side = convolved_side(size, taps, step, pad, gap, more, transposed)
        if transposed:  # inputs and outputs trade places
            axes.append([pair[::-1] for pair in _tap_slices(side, size, taps, step, pad, gap)])
        else:
            axes.append(_tap_slices(size, side, taps, step, pad, gap))
        sides.append(side)

    def by_tap(bits: Bits) -> NDArray[np.int64]:
        """(channel, tap): how many of the flagged inputs that tap meets."""
        counts = np.bitwise_count(bits)
        counts, most = (
            (counts[0], 8) if len(bits) == 1 else (counts.sum(axis=0, dtype=np.int64), 8 * len(bits))
        )
        for pairs in axes:
            most *= counts.shape[1]  # narrow sums are much quicker
            counts = np.stack(
                [counts[:, met].sum(axis=1, dtype=_wide_enough(most)) for _, met in pairs], axis=-1
            )
        return counts.reshape(len(counts), prod(kernel)).astype(np.int64)

    flags = _spike_flags(values)
    activity = Activity(spiking=flags is not None)
    if flags is not None:
        bits = _pack_samples(flags)
        rows = by_tap(bits).sum(axis=1)
        activity.synops = int(rows.sum()) * (weight.shape[1] if transposed else weight.shape[0] // groups)
        if not transposed and wanted.crossbar_sizes != ():
            reached = _receptive_fields(bits, sides, axes).swapaxes(0, 1)
            patches = _patches_by_size(
                reached.reshape(groups, weight.shape[1], len(bits) * prod(sides)), wanted.crossbar_sizes
            )
            activity.spikes = Spikes(int(np.count_nonzero(flags)), flags.size, rows.tolist(), patches)
    if wanted.effective:
        present = _as_array(weight) != 0
        fan_out = (present if transposed else present.reshape(groups, -1, *present.shape[1:])).sum(axis=1)
        activity.effective = int(
            (by_tap(_pack_samples(values != 0)) * fan_out.reshape(-1, prod(kernel))).sum()
        )
        activity.ternary = activity.spiking or _spike_flags(values, signed=True) is not None
    return activity


def _pack_samples(flags: Flags) -> Bits:
    """Eight samples to a byte, so that all later passes have an eighth of the work."""
    bits = np.zeros((-(-len(flags) // 8), *flags.shape[1:]), np.uint8)
    for first in range(min(8, len(flags))):
        samples = flags[first::8].view(np.uint8)
        bits += bits
        bits[: len(samples)] |= samples
    return bits


def _receptive_fields(bits: Bits, sides: list[int], axes: list[list[tuple[slice, slice]]]) -> Bits:
    """For each output position and channel, whether any tap meets a spike. One axis at a time."""
    for axis, (side, pairs) in enumerate(zip(sides, axes), start=2):
        before = (slice(None),) * axis
        reached = np.zeros((*bits.shape[:axis], side, *bits.shape[axis + 1 :]), np.uint8)
        for outputs, met in pairs:
            reached[(*before, outputs)] |= bits[(*before, met)]
        bits = reached
    return bits


def _product(left: Tensor, right: Tensor, weight_on_right: bool | None, wanted: ActivityOptions) -> Activity:
    # Both become (batch, free, inner), with the weights, if there are any, second.
    left, right = (each if is_strided(each) else each.to_dense() for each in (left, right))
    first, second = (
        each[(None,) * (3 - each.dim())] for each in (left, right.mT if right.dim() > 1 else right)
    )
    if weight_on_right is False:
        first, second = second, first
    values, is_layer = _as_array(first), weight_on_right is not None
    flags = _spike_flags(values)
    other_flags = None if is_layer else _spike_flags(_as_array(second))
    activity = Activity(spiking=flags is not None or other_flags is not None)
    if flags is not None and other_flags is not None:
        activity.synops = _coincidences(flags, other_flags)
    elif flags is not None:
        activity.synops = int(np.count_nonzero(flags)) * second.shape[1]
    elif other_flags is not None:
        activity.synops = int(np.count_nonzero(other_flags)) * first.shape[1]
    if flags is not None and is_layer and wanted.crossbar_sizes != ():
        shared = len(second) > 1 and second.stride(0) == 0
        reached = (flags.reshape(1, -1, flags.shape[2]) if shared else flags).swapaxes(1, 2)
        rows = reached.sum(axis=2).reshape(-1).tolist()
        activity.spikes = Spikes(
            sum(rows), flags.size, rows, _patches_by_size(np.packbits(reached, axis=2), wanted.crossbar_sizes)
        )
    if wanted.effective:
        others = _as_array(second)
        activity.effective = _coincidences(values != 0, others != 0)
        candidates = [values] if is_layer else [values, others]
        activity.ternary = any(_spike_flags(each, signed=True) is not None for each in candidates)
    return activity


def _coincidences(first: Flags, second: Flags) -> int:
    """The products in which both factors are flagged."""
    return int((first.sum(axis=1, dtype=np.int64) * second.sum(axis=1, dtype=np.int64)).sum())
