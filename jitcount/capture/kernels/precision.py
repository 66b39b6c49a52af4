"""Reads torch's settings for the formats in which float32 contractions may run."""

from __future__ import annotations

from typing import Any

import torch

from jitcount.graph import Precision
from jitcount.handles.precision import Setting

_backends: Any = torch.backends


def allowed_precision(setting: Setting) -> Precision:
    """The quickest format on either a CPU or a GPU, since a run on one is often a stand-in for the other."""
    on_gpu = _backends.cuda.matmul
    if setting != "matmul" and _backends.cudnn.enabled:
        on_gpu = getattr(_backends.cudnn, setting)
    allowed = (on_gpu.fp32_precision, getattr(_backends.mkldnn, setting).fp32_precision)
    if "bf16" in allowed:
        return "bfloat16"
    return "tf32" if "tf32" in allowed else "float32"
