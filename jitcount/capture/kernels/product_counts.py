"""Counts what the spikes that enter a matrix product meet.

Both factors are first brought to the shape (batch, rows, inner), where `inner` is summed over. Within a
batch, each element of one then meets every row of the other once.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from jitcount.capture.base.describe import is_strided
from jitcount.capture.kernels.bits import active_tiles_by_size
from jitcount.capture.kernels.spikes import Flags, as_array, is_ternary, spike_flags
from jitcount.graph import Activity, Spikes


def count_layer_product(
    left: Tensor, right: Tensor, weight_is_left: bool, effective: bool, crossbar_sizes: tuple[int, ...] | None
) -> Activity:
    """The activity of `left @ right`, of which one is a weight. `ActivityOptions` explains the options."""
    left, right = _aligned(left, right)
    input, weight = (right, left) if weight_is_left else (left, right)
    weight_batches, output_features, _ = weight.shape
    values = as_array(input)
    flags = spike_flags(values)
    activity = Activity(spiking=flags is not None)
    if flags is not None:
        activity.synops = int(np.count_nonzero(flags)) * output_features
        if crossbar_sizes != ():
            batches_share_weight = weight_batches > 1 and weight.stride(0) == 0
            activity.spikes = _for_crossbars(flags, batches_share_weight, crossbar_sizes)
    if effective:
        activity.effective = _coincidences(values != 0, as_array(weight) != 0)
        activity.ternary = activity.spiking or is_ternary(values)
    return activity


def count_product_of_activations(left: Tensor, right: Tensor, effective: bool) -> Activity:
    """The activity of `left @ right`, where either or both may be spikes, as in spiking attention."""
    left_values, right_values = map(as_array, _aligned(left, right))
    left_flags, right_flags = spike_flags(left_values), spike_flags(right_values)
    left_rows, right_rows = left_values.shape[1], right_values.shape[1]
    activity = Activity(spiking=left_flags is not None or right_flags is not None)
    if left_flags is not None and right_flags is not None:
        activity.synops = _coincidences(left_flags, right_flags)
    elif left_flags is not None:
        activity.synops = int(np.count_nonzero(left_flags)) * right_rows
    elif right_flags is not None:
        activity.synops = int(np.count_nonzero(right_flags)) * left_rows
    if effective:
        activity.effective = _coincidences(left_values != 0, right_values != 0)
        activity.ternary = activity.spiking or is_ternary(left_values) or is_ternary(right_values)
    return activity


def _aligned(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Both factors as (batch, rows, inner)."""
    if not is_strided(left):
        left = left.to_dense()
    if not is_strided(right):
        right = right.to_dense()
    if right.dim() > 1:
        right = right.mT
    return _with_three_dims(left), _with_three_dims(right)


def _with_three_dims(tensor: Tensor) -> Tensor:
    new_dims = (None,) * (3 - tensor.dim())
    return tensor[new_dims]


def _for_crossbars(flags: Flags, batches_share_weight: bool, sizes: tuple[int, ...] | None) -> Spikes:
    """A batch with a weight of its own has its own crossbars, as a group of a convolution has."""
    channels = flags.shape[2]
    by_group = flags.reshape(1, -1, channels) if batches_share_weight else flags
    sites_last = by_group.swapaxes(1, 2)
    by_channel = sites_last.sum(axis=2).reshape(-1).tolist()
    tiles = active_tiles_by_size(np.packbits(sites_last, axis=2), sizes)
    return Spikes(sum(by_channel), flags.size, by_channel, tiles)


def _coincidences(left: Flags, right: Flags) -> int:
    """The multiplications in which both factors are flagged."""
    return int((left.sum(axis=1, dtype=np.int64) * right.sum(axis=1, dtype=np.int64)).sum())
