"""Fourier transforms, at the customary 5 N log2 N, and half of that for a real signal."""

from __future__ import annotations

from math import log2, prod

from jitcount.graph import Inputs
from jitcount.handles.arithmetic import ARITHMETIC
from jitcount.handles.registry import Outputs
from jitcount.values import Value


def _complex_transform_flops(signal: Value, inputs: Inputs) -> float:
    length = prod(signal.dims[dim] for dim in inputs["dim"].value)
    return 5 * signal.numel * log2(max(length, 1))


@ARITHMETIC.register("_fft_c2c")
def _complex_to_complex(inputs: Inputs, outputs: Outputs) -> int:
    return round(_complex_transform_flops(inputs[0], inputs))


# N is the length of the real side; the complex one holds only half of the spectrum.


@ARITHMETIC.register("_fft_r2c")
def _real_to_complex(inputs: Inputs, outputs: Outputs) -> int:
    return round(_complex_transform_flops(inputs[0], inputs) / 2)


@ARITHMETIC.register("_fft_c2r")
def _complex_to_real(inputs: Inputs, outputs: Outputs) -> int:
    return round(_complex_transform_flops(outputs[0], inputs) / 2)
