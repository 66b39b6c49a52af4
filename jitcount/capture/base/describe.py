"""Turns Python objects into `Value`s, and into keys that say when two calls are alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcount.capture.base.patching import TensorBase
from jitcount.values import NONE, OPAQUE, Value

_size, _stride = TensorBase.size, TensorBase.stride
_NAMED_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)
_LITERALS: tuple[Any, ...] = (bool, int, float, complex, str)
_OWN_KEYS = frozenset({int, type(None), str, *_NAMED_CONSTANTS})
# 1, 1.0 and True are equal as keys, but promote dtypes differently.
_TYPED_KEYS = frozenset({bool, float, complex})
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Layout(NamedTuple):
    """All that is needed to make a tensor like another, without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(_size(tensor)), _stride(tensor), tensor.dtype, tensor.device)

    def empty(self, device: Any = None) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device or self.device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_state() -> tuple[tuple[bool, torch.dtype], ...]:
    devices = ("cpu", "cuda", "mps", "xpu")
    return tuple((torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all there is to say about it."""
    intercepts = type(tensor) not in _PLAIN_TENSORS and torch._C._dispatch_keys(tensor).has(
        torch._C.DispatchKey.Python
    )
    return is_strided(tensor) and not tensor.is_quantized and not intercepts


def freeze(items: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """A hashable key for these arguments. Their tensors are appended to `tensors`, in order."""
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if kind in _OWN_KEYS:
            key.append(item)
        elif kind in _PLAIN_TENSORS and item.layout is torch.strided and not item.is_nested:
            tensors.append(item)
            key.append((_size(item), _stride(item), item.dtype, item.device))
        elif kind in _TYPED_KEYS:
            key.append((kind, item))
        elif isinstance(item, (list, tuple)):
            key.append(freeze(item, tensors))
        elif isinstance(item, Tensor):
            tensors.append(item)
            key.append((kind, describe(item), item.device))
        else:
            key.append((kind, describe(item)))
    return tuple(key)


def map_leaves(item: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, with each leaf of this kind replaced."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, (list, tuple)):
        items = [map_leaves(each, kind, function) for each in item]
        return items if isinstance(item, list) else tuple(items)
    if isinstance(item, dict):
        return {key: map_leaves(each, kind, function) for key, each in item.items()}
    return item


def tensors_in(item: Any) -> list[Tensor]:
    if isinstance(item, Tensor):
        return [item]
    if isinstance(item, (list, tuple)):
        return [tensor for each in item for tensor in tensors_in(each)]
    return tensors_in(list(item.values())) if isinstance(item, Mapping) else []


def describe(item: Any) -> Value:
    if item is None:
        return NONE
    if isinstance(item, Tensor):
        return _describe_tensor(item)
    for kind in _LITERALS:
        if isinstance(item, kind):
            return Value.constant(kind(item))
    if isinstance(item, (list, tuple)):
        return Value("list", items=tuple(map(describe, item)))
    if isinstance(item, _NAMED_CONSTANTS):
        return Value.constant(str(item).removeprefix("torch."))
    if isinstance(item, torch.ScriptObject):
        return Value("opaque", items=tuple(map(_describe_tensor, packed_tensors(item))))
    return OPAQUE


def packed_tensors(packed: Any) -> list[Tensor]:
    """The weight and bias inside a quantized layer's packed parameters."""
    if isinstance(packed, Tensor):
        return [packed]
    if isinstance(packed, (list, tuple)):
        return [tensor for item in packed for tensor in packed_tensors(item)]
    if isinstance(packed, torch.ScriptObject):
        for method in ("unpack", "__getstate__"):
            if packed._has_method(method):  # type: ignore[attr-defined]
                return packed_tensors(packed._get_method(method)())
    return []


def _describe_tensor(tensor: Tensor) -> Value:
    dtype, itemsize = dtype_name(tensor.dtype), tensor.element_size()
    if is_strided(tensor):
        return Value("tensor", tuple(_size(tensor)), dtype, itemsize, _stride(tensor))
    if tensor.is_nested:
        shapes = [_size(part) for part in tensor.unbind()]
        padded = (len(shapes), *map(max, zip(*shapes)))
        elements = sum(shape.numel() for shape in shapes)
        return Value("tensor", padded, dtype, itemsize, stored=(elements, elements * itemsize))
    if tensor.is_mkldnn:
        return Value("tensor", tuple(_size(tensor)), dtype, itemsize)
    if tensor.is_sparse:
        parts = [tensor._values(), tensor._indices()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    else:
        parts = [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    stored = (parts[0].numel(), sum(part.nbytes for part in parts))
    return Value("tensor", tuple(_size(tensor)), dtype, itemsize, stored=stored)


def summarise(args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    """Arguments as a person reads them: `float32[1, 3], mask=None`."""

    def one(item: Any) -> str:
        if isinstance(item, Mapping):
            return "{" + summarise((), item) + "}"
        if isinstance(item, (list, tuple)):
            return "[" + summarise(item[:8], {}) + (", ...]" if len(item) > 8 else "]")
        value = describe(item) if not isinstance(item, torch.ScriptObject) else OPAQUE
        return f"<{type(item).__name__}>" if value.kind == "opaque" else str(value)[:80]

    return ", ".join([*map(one, args), *(f"{name}={one(item)}" for name, item in kwargs.items())])
