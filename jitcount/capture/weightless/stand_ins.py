"""Lets a model on the meta device take the paths that it takes on a CPU.

On meta tensors torch picks other kernels: attention runs unfused, and autocast is off. So for the run each
one is replaced by a CPU tensor whose memory is never touched.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from jitcount.capture.base.describe import Layout
from jitcount.capture.base.snapshot import Snapshot
from jitcount.capture.base.storages import is_wrapper
from jitcount.capture.weightless.shapes import placeholder


def replace_meta_tensors(snapshot: Snapshot) -> dict[int, Tensor]:
    """Puts stand-ins into the snapshot's containers, and returns them by the id of what they replace."""
    stand_ins = {
        id(tensor): _stand_in_for(tensor)
        for tensor in snapshot.tensors
        if tensor.is_meta and not nn.parameter.is_lazy(tensor)
    }
    if not stand_ins:
        return {}
    for container, saved in snapshot.containers:
        if isinstance(container, (dict, list)):
            for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
                if id(item) in stand_ins:
                    container[key] = stand_ins[id(item)]
    return stand_ins


def _stand_in_for(tensor: Any) -> Tensor:
    if is_wrapper(type(tensor)):  # such as torchao's, whose data and scales are tensors inside it
        names, context = tensor.__tensor_flatten__()
        inner = {name: _stand_in_for(getattr(tensor, name)) for name in names}
        stand_in = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    else:
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor)
        stand_in = placeholder(Layout.of(dense)._replace(device=torch.device("cpu")))
    if not isinstance(tensor, nn.Parameter):
        return stand_in
    if is_wrapper(type(tensor)):
        return nn.Parameter(stand_in, tensor.requires_grad)
    parameter = Tensor._make_subclass(type(tensor), stand_in, tensor.requires_grad)
    parameter.__dict__ = tensor.__dict__  # the snapshot puts stand-ins into it too, and restores it
    return parameter
