"""Reads torch's settings for the formats in which float32 contractions may run."""

from __future__ import annotations

import torch

from jitcount.graph import Precision
from jitcount.handles.precision import Setting

# What torch.backends calls. Its attributes take several times as long, and each contraction asks.
_precision_of = torch._C._get_fp32_precision_getter
_uses_cudnn = torch._C._get_cudnn_enabled


def allowed_precision(setting: Setting) -> Precision:
    """The quickest format on either a CPU or a GPU, since a run on one is often a stand-in for the other."""
    gpu_setting = setting if _uses_cudnn() else "matmul"
    allowed = (_precision_of("cuda", gpu_setting), _precision_of("mkldnn", setting))
    if "bf16" in allowed:
        return "bfloat16"
    return "tf32" if "tf32" in allowed else "float32"
