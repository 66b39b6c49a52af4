"""A device as the roofline sees it: peak FLOP/s by dtype, and a bandwidth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jitcount.errors import BadValueError, check_amount, check_name

_TERA = 1e12
# Dense rates in TFLOP/s and bandwidth in TB/s. docs/roofline.md gives the sources.
_A100 = {"float64": 19.5, "float32": 19.5, "tf32": 156, "float16": 312, "bfloat16": 312, "int8": 624}
_H100_SXM = {"float64": 67, "float32": 67, "tf32": 494.5, "float16": 989.5, "bfloat16": 989.5}
_H100_SXM |= {"float8": 1979, "int8": 1979}
_H100_PCIE = {"float64": 51, "float32": 51, "tf32": 378, "float16": 756.5, "bfloat16": 756.5}
_H100_PCIE |= {"float8": 1513, "int8": 1513}
_PRESETS = {
    "a100-40gb": ("A100 SXM 40 GB", _A100, 1.555),
    "a100-80gb": ("A100 SXM 80 GB", _A100, 2.039),
    "h100-sxm": ("H100 SXM", _H100_SXM, 3.35),
    "h100-pcie": ("H100 PCIe", _H100_PCIE, 2.0),
}
PRESET_NAMES = tuple(_PRESETS)
ANY_DTYPE = "any"


@dataclass(frozen=True)
class Device:
    """`peak_flops` is FLOP/s, as one number or by dtype and for "tf32"; `bandwidth` is bytes a second.

    >>> Device({"float32": 20e12, "bfloat16": 300e12}, bandwidth=1e12).peak_flops["float32"]
    20000000000000.0
    >>> Device.preset("h100-sxm").name
    'H100 SXM'
    """

    peak_flops: Any  # once it is made, a dict by the dtype's name
    bandwidth: float
    name: str = "your device"

    def __post_init__(self) -> None:
        given = self.peak_flops if isinstance(self.peak_flops, Mapping) else {ANY_DTYPE: self.peak_flops}
        if not isinstance(self.name, str):
            raise BadValueError(f"a device's name must be text, not {self.name!r}")
        if not given:
            raise BadValueError("peak_flops needs a rate for at least one dtype")
        rates = {
            str(dtype).lower().removeprefix("torch."): check_amount(
                f"peak_flops for {dtype}", rate, allow_zero=False
            )
            for dtype, rate in given.items()
        }
        object.__setattr__(self, "peak_flops", rates)
        object.__setattr__(self, "bandwidth", check_amount("bandwidth", self.bandwidth, allow_zero=False))

    @classmethod
    def preset(cls, name: str) -> Device:
        """One of "a100-40gb", "a100-80gb", "h100-sxm" and "h100-pcie"."""
        title, rates, bandwidth = _PRESETS[check_name("device", str(name).lower(), _PRESETS)]
        return cls({dtype: rate * _TERA for dtype, rate in rates.items()}, bandwidth * _TERA, title)

    @classmethod
    def measure(cls, device: str = "cpu") -> Device:
        """Times matrix products and a copy on this machine, in about a second."""
        from jitcount.hardware.measuring import measure

        return cls(*measure(device), name=f"this machine's {device}, as measured")


def as_device(device: Device | str) -> Device:
    """A `Device` as it is, or the preset of that name."""
    return device if isinstance(device, Device) else Device.preset(device)


def rate_for(device: Device, dtype: str) -> float | None:
    """The device's FLOP/s for a dtype's name, or None if it has no such rate."""
    if dtype.startswith("float8"):
        family = "float8"
    elif dtype.startswith("float4"):
        family = "float4"
    elif dtype.endswith("int8"):
        family = "int8"
    else:
        family = dtype
    for key in (dtype, family, ANY_DTYPE):
        if key in device.peak_flops:
            return device.peak_flops[key]
    return None
