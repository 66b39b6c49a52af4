"""The cache key: a digest of all that can be reached from a model and its inputs, code included."""

from __future__ import annotations

import hashlib
import logging
import weakref
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitcount.cache.code import is_library_file, library_stamp, names_in, write_only_names
from jitcount.capture.base.describe import describe, is_ordinary, packed_tensors
from jitcount.capture.base.patching import storage_of

_BY_REPR = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), range, slice),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)
_BY_NAME = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# They cannot steer a cached run: one that depends on random numbers is not stored.
_INERT = (logging.Logger, torch.Generator, torch.utils.hooks.RemovableHandle)
_DIFFERS_BY_PROCESS = ("_original_object_hash",)  # transformers keeps Python's hash of a string
_MAX_OBJECTS = 1_000_000


class CannotFingerprint(Exception):
    pass


class Fingerprint:
    def __init__(self, subject: Any) -> None:
        self._digest = hashlib.sha256()
        self._numbers: dict[int, int] = {}
        self._alive: list[Any] = []  # so that no id is used twice
        self._tensors: list[Tensor] = []
        try:
            self._add(subject)
        except RecursionError:
            raise CannotFingerprint("an object that is nested this deep") from None
        self.key = self._digest.hexdigest()[:32]

    @cached_property
    def key_with_values(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._tensors:
            if tensor.is_quantized or tensor.layout is not torch.strided:
                tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            if not is_ordinary(tensor):
                raise CannotFingerprint(f"the values of a {type(tensor).__name__}")
            if not tensor.is_meta:
                flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
                digest.update(np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8)).data)
        return f"{self.key}-{digest.hexdigest()[:32]}"

    def _write(self, *parts: Any) -> None:
        self._digest.update(ascii(parts).encode())

    def _seen(self, item: Any) -> bool:
        """Numbers each object, so that sharing and cycles are part of the key."""
        if id(item) in self._numbers:
            self._write("again", self._numbers[id(item)])
            return True
        if len(self._alive) > _MAX_OBJECTS:
            raise CannotFingerprint("a model that reaches this many objects")
        self._numbers[id(item)] = len(self._alive)
        self._alive.append(item)
        return False

    def _add_all(self, label: str, items: Any) -> None:
        items = list(items)
        self._write(label, len(items))
        for item in items:
            self._add(item)

    def _add(self, item: Any) -> None:
        kind = type(item)
        if kind in _BY_REPR:
            self._write(item)
        elif kind is tuple or kind is torch.Size:
            self._add_all("tuple", item)
        elif isinstance(item, _INERT):
            self._write(kind.__name__)
        elif self._seen(item):
            pass
        elif kind is list:
            self._add_all("list", item)
        elif kind is dict or kind is OrderedDict:
            self._add_all("dict", item.items())
        elif kind is set or kind is frozenset:
            self._add_all("set", sorted(item, key=repr))
        elif isinstance(item, Tensor):
            self._add_tensor(item)
        elif isinstance(item, type):
            self._add_class(item)
        elif kind is FunctionType:
            self._add_function(item)
        elif kind is CodeType:
            self._write(item.co_code, item.co_names, item.co_varnames, item.co_freevars, item.co_argcount)
            self._write(item.co_kwonlyargcount, getattr(item, "co_exceptiontable", b""))
            self._add(item.co_consts)
        elif isinstance(item, ModuleType):
            self._write("module", library_stamp(item.__name__) or item.__name__)
        else:
            self._add_object(item)

    def _add_object(self, item: Any) -> None:
        kind = type(item)
        if kind is MethodType:
            self._add((item.__func__, item.__self__))
        elif kind is BuiltinFunctionType:
            self._add((item.__module__, item.__qualname__, item.__self__))
        elif isinstance(item, (staticmethod, classmethod)):
            self._add(item.__func__)
        elif isinstance(item, property):
            self._add((item.fget, item.fset))
        elif isinstance(item, cached_property):
            self._add(item.func)
        elif isinstance(item, weakref.ref):
            self._add(item())
        elif isinstance(item, _BY_NAME):
            self._write(str(item))
        elif isinstance(item, (torch.jit.ScriptFunction, torch._C.ScriptMethod)):
            self._write(_script_code(item))
        elif kind is torch._C.ScriptModule:
            self._add([item._get_method(name) for name in item._method_names()])
            self._add(torch._C._jit_debug_module_iterators(item)["named_attributes_r"])  # type: ignore[attr-defined]
        elif isinstance(item, torch.ScriptObject) and (tensors := packed_tensors(item)):
            self._add((tensors, _convolution_settings(item)))
        elif isinstance(item, torch.jit.ScriptModule):
            self._add(("scripted", item._c, list(item._modules.keys())))
        elif isinstance(item, nn.Module):
            self._add((kind, _attributes(item)))
        elif hasattr(item, "__wrapped__") and kind.__module__ == "functools":
            self._add(item.__wrapped__)
        else:
            self._add_by_pickle_protocol(item)

    def _add_by_pickle_protocol(self, item: Any) -> None:
        """What pickle would store is an object's whole state; what it refuses has hidden state."""
        try:
            recipe = item.__reduce_ex__(4)
            parts: list[Any] = (
                [recipe]
                if isinstance(recipe, str)
                else [*recipe[:3], *(list(each or ()) for each in recipe[3:5])]
            )
        except Exception:
            raise CannotFingerprint(f"an object of type {type(item).__qualname__}") from None
        if hasattr(item, "__dict__") and len(parts) > 2:
            state = parts[2]
            parts[2] = (
                _attributes(item),
                None if isinstance(state, dict) and state.keys() <= vars(item).keys() else state,
            )
        self._add((type(item), *parts))

    def _add_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._write("lazy", tensor.dtype)
            return
        self._add(type(tensor))
        self._write(describe(tensor), tensor.layout, tensor.device, tensor.requires_grad)
        if is_ordinary(tensor):
            memory = storage_of(tensor)
            self._seen(memory)
            self._write(tensor.storage_offset(), memory.nbytes(), tensor.is_conj(), tensor.is_neg())
        if type(tensor) not in (Tensor, nn.Parameter):
            self._add(vars(tensor))
        self._tensors.append(tensor)

    def _add_class(self, kind: type) -> None:
        stamp = library_stamp(kind.__module__ or "builtins")
        self._write("class", kind.__qualname__, stamp)
        if stamp is not None and not issubclass(kind, (nn.Module, torch.autograd.Function)):
            return
        members = {name: each for name, each in vars(kind).items() if not _is_machinery(name, each)}
        functions = [getattr(each, "__func__", each) for each in members.values()]
        codes = [each.__code__ for each in functions if isinstance(each, FunctionType)]
        if stamp is None:
            logs = set().union(*map(write_only_names, codes))
            logs -= set().union(*(names_in(code) - write_only_names(code) for code in codes))
            members = {name: each for name, each in members.items() if not _is_log(name, each, logs)}
        else:  # an installed class changes only by being patched
            members = {
                name: each for name, each in members.items() if isinstance(each, (FunctionType, *_BY_REPR))
            }
        self._add((kind.__bases__, sorted(members.items(), key=lambda pair: pair[0])))

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # an empty cell
                cells[name] = cell.cell_contents
        self._add(code)
        if is_library_file(code.co_filename):
            kinds = (FunctionType, MethodType, nn.Module, Tensor, *_BY_REPR)
            self._write(library_stamp(function.__module__ or "builtins"))
            self._add([each for each in cells.values() if isinstance(each, kinds)])
            return
        logs, names = write_only_names(code), names_in(code)
        used = {
            name: function.__globals__[name] for name in sorted(names) if name in function.__globals__
        } | cells
        self._add((function.__defaults__, function.__kwdefaults__, vars(function)))
        self._add_variables(used, names, logs, set())

    def _add_variables(
        self, variables: dict[str, Any], names: set[str], logs: set[str], entered: set[str]
    ) -> None:
        for name, value in variables.items():
            if not _is_log(name, value, logs):
                self._add((name, value))
                if isinstance(value, ModuleType) and value.__name__ not in entered:
                    entered.add(value.__name__)
                    members = {each: vars(value)[each] for each in sorted(names) if each in vars(value)}
                    if library_stamp(value.__name__) is not None:
                        kinds = (FunctionType, BuiltinFunctionType, ModuleType, type, *_BY_REPR)
                        members = {
                            key: each
                            for key, each in members.items()
                            if isinstance(each, kinds) or key == "environ"
                        }
                    self._add_variables(members, names, logs, entered)


def _is_log(name: str, value: Any, write_only: set[str]) -> bool:
    """A plain counter or list that the code only adds to. Another class's `append` may do real work."""
    return name in write_only and type(value) in (int, float, list, set, dict)


def _script_code(function: Any) -> list[str]:
    """Its graph, without the comments that hold file paths."""
    return [line.partition(" # ")[0] for line in str(function.inlined_graph).splitlines()]


def _convolution_settings(packed: Any) -> list[Any]:
    names = ("stride", "padding", "output_padding", "dilation", "groups", "transpose")
    return [packed._get_method(name)() for name in names if packed._has_method(name)]


def _is_machinery(name: str, member: Any) -> bool:
    """What Python and torch put on a class for themselves."""
    is_code = isinstance(member, (FunctionType, staticmethod, classmethod))
    special = (name.startswith("__") and not is_code) or name in (
        "_abc_impl",
        "_backward_cls",
        "_forward_cls",
    )
    return special or type(member).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")


def _attributes(item: Any) -> list[tuple[str, Any]]:
    """Hooks are kept under ids that count up through the process, so only their order is taken."""
    return [
        (name, list(value.values()) if "_hooks" in name and isinstance(value, dict) else value)
        for name, value in vars(item).items()
        if name not in _DIFFERS_BY_PROCESS
    ]
