"""Tells whether uninitialised memory was written by code that no dispatch mode sees."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

_PATTERN = b"\xa5\x5a\xc3\x7f"


def _places(memory: Any) -> list[int]:
    """The start, middle and end of host memory. In deterministic mode, its contents must stay."""
    if (
        isinstance(memory, torch.Tensor)
        or memory.device.type != "cpu"
        or torch.are_deterministic_algorithms_enabled()
    ):
        return []
    last = memory.nbytes() - len(_PATTERN)
    middle = last // 2 - last // 2 % len(_PATTERN)
    offsets = {0, middle, last - last % len(_PATTERN)} if last >= 0 else ()
    return [memory.data_ptr() + offset for offset in offsets]


def plant(memory: Any) -> None:
    for address in _places(memory):
        ctypes.memmove(address, _PATTERN, len(_PATTERN))


def is_intact(memory: Any) -> bool:
    """False also where none could be planted: on a GPU, memory that is used is taken to have been written."""
    places = _places(memory)
    return bool(places) and all(ctypes.string_at(address, len(_PATTERN)) == _PATTERN for address in places)
