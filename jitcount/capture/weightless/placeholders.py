"""Tensors that have a layout, and values that nobody has computed."""

from __future__ import annotations

import mmap
import sys
from math import prod

import torch
from torch import Tensor

from jitcount.capture.base.describe import Layout
from jitcount.capture.base.patching import storage_of

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def real_device(device: torch.device) -> torch.device:
    """The device whose kernels decide layouts. A model on the meta device is counted as on a CPU."""
    return torch.device("cpu") if device.type == "meta" else device


def placeholder(layout: Layout) -> Tensor:
    """A tensor whose memory is never touched, so that on a CPU it takes only address space."""
    try:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
    except RuntimeError:
        if layout.device.type != "cpu" or sys.platform != "linux":
            raise
    # Linux refuses one allocation larger than the machine's memory, unless told to reserve none.
    nbytes = prod(layout.shape) * layout.dtype.itemsize
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = storage_of(torch.frombuffer(pages, dtype=torch.uint8))
    return torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.strides)
