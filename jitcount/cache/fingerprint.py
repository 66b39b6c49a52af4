"""The cache key: a digest of all that can be reached from a model and its inputs, code included.

- A wrong hit is a wrong number, and a miss only costs time. So an object whose state cannot be seen raises
  `CannotFingerprint`, and the run is not cached.
- The key must be the same in another process. So no id, hash or file path goes into it.
- Most runs do not depend on the values in tensors, and weights are slow to digest. So there are two keys: one
  without values, and one with them, for a run that has read some.
"""

from __future__ import annotations

import hashlib
import logging
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jitcount.cache.code import is_library_file, library_stamp, names_in
from jitcount.cache.write_only import is_log, write_only_in_all, write_only_names
from jitcount.capture.base.describe import describe, is_ordinary, packed_tensors
from jitcount.capture.base.patching import storage_of

# Their repr says all about them.
_LITERALS = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), range, slice),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# They cannot steer a cached run: one that depends on random numbers is not stored.
_INERT = (logging.Logger, torch.Generator, torch.utils.hooks.RemovableHandle)

# Installed code changes only by being patched or configured. These are what a patch or a setting may be, in
# each place; following the rest would reach registries and caches that differ from run to run.
_FOLLOWED_IN_LIBRARY_CLASSES = (FunctionType, *_LITERALS)
_FOLLOWED_IN_LIBRARY_CLOSURES = (FunctionType, MethodType, nn.Module, Tensor, *_LITERALS)
_FOLLOWED_IN_LIBRARY_MODULES = (FunctionType, BuiltinFunctionType, ModuleType, type, *_LITERALS)

# What Python and torch put on a class for themselves.
_MACHINERY_NAMES = ("_abc_impl", "_backward_cls", "_forward_cls")
_MACHINERY_TYPES = ("member_descriptor", "getset_descriptor", "_tuplegetter")

_DIFFERS_BY_PROCESS = ("_original_object_hash",)  # transformers keeps Python's hash of a string
_CONVOLUTION_SETTINGS = ("stride", "padding", "output_padding", "dilation", "groups", "transpose")
_PICKLE_PROTOCOL = 4
_MAX_OBJECTS = 1_000_000
_KEY_LENGTH = 32  # hexadecimal digits


class CannotFingerprint(Exception):
    """The message names what stands in the way, as a noun phrase."""


class Fingerprint:
    """The keys of one subject. `key` covers all of it but the values in its tensors."""

    def __init__(self, subject: object) -> None:
        self._digest = hashlib.sha256()
        self._numbers: dict[int, int] = {}  # by id, in the order of first sight
        self._alive: list[object] = []  # so that no id is used twice
        self._tensors: list[Tensor] = []
        try:
            self._add(subject)
        except RecursionError:
            raise CannotFingerprint("an object that is nested this deep") from None
        self.key = self._digest.hexdigest()[:_KEY_LENGTH]

    @cached_property
    def key_with_values(self) -> str:
        """`key`, followed by a digest of the values in all tensors."""
        digest = hashlib.sha256()
        for tensor in self._tensors:
            digest.update(_bytes_of(tensor))
        return f"{self.key}-{digest.hexdigest()[:_KEY_LENGTH]}"

    def _write(self, *parts: object) -> None:
        self._digest.update(ascii(parts).encode())

    def _add_identity(self, item: object) -> bool:
        """Makes sharing and cycles part of the key. Returns whether the object is new."""
        if id(item) in self._numbers:
            self._write("again", self._numbers[id(item)])
            return False
        if len(self._alive) > _MAX_OBJECTS:
            raise CannotFingerprint("a model that reaches this many objects")
        self._numbers[id(item)] = len(self._alive)
        self._alive.append(item)
        return True

    def _add_all(self, label: str, items: Iterable[object]) -> None:
        items = list(items)
        self._write(label, len(items))
        for item in items:
            self._add(item)

    def _add(self, item: Any) -> None:
        # Containers are tested by exact type, since a subclass may have state and code of its own.
        kind = type(item)
        if kind in _LITERALS:
            self._write(item)
        elif kind is tuple or kind is torch.Size:
            self._add_all("tuple", item)
        elif isinstance(item, _INERT):
            self._write(kind.__name__)
        elif not self._add_identity(item):
            return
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
            self._add_code(item)
        elif isinstance(item, ModuleType):
            self._write("module", library_stamp(item.__name__) or item.__name__)
        elif isinstance(item, _OPERATORS):
            self._write(str(item))
        elif isinstance(item, (torch.jit.ScriptFunction, torch._C.ScriptMethod)):
            self._write(_script_code(item))
        elif kind is torch._C.ScriptModule:
            self._add([item._get_method(name) for name in item._method_names()])
            self._add(torch._C._jit_debug_module_iterators(item)["named_attributes_r"])  # type: ignore[attr-defined]
        else:
            self._add(_state_of(item))

    def _add_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._write("lazy", tensor.dtype)
            return
        self._add(type(tensor))
        self._write(describe(tensor), tensor.layout, tensor.device, tensor.requires_grad)
        if is_ordinary(tensor):
            storage = storage_of(tensor)
            self._add_identity(storage)
            self._write(tensor.storage_offset(), storage.nbytes(), tensor.is_conj(), tensor.is_neg())
        if type(tensor) not in (Tensor, nn.Parameter):
            self._add(vars(tensor))
        self._tensors.append(tensor)

    def _add_class(self, kind: type) -> None:
        stamp = library_stamp(kind.__module__ or "builtins")
        self._write("class", kind.__qualname__, stamp)
        if stamp is None:
            members = _members_of_own_class(kind)
        elif issubclass(kind, (nn.Module, torch.autograd.Function)):
            members = _of_types(_members(kind), _FOLLOWED_IN_LIBRARY_CLASSES)
        else:
            return
        self._add((kind.__bases__, [(name, members[name]) for name in sorted(members)]))

    def _add_code(self, code: CodeType) -> None:
        """Leaves out the file and the line numbers, so that comments and moves change nothing."""
        self._write(code.co_code, code.co_names, code.co_varnames, code.co_freevars, code.co_argcount)
        self._write(code.co_kwonlyargcount, getattr(code, "co_exceptiontable", b""))  # from Python 3.11
        self._add(code.co_consts)

    def _add_function(self, function: FunctionType) -> None:
        code, closure = function.__code__, _closure(function)
        self._add(code)
        if is_library_file(code.co_filename):
            self._write(library_stamp(function.__module__ or "builtins"))
            self._add(list(_of_types(closure, _FOLLOWED_IN_LIBRARY_CLOSURES).values()))
            return
        names = names_in(code)
        variables = _named(function.__globals__, names) | closure
        self._add((function.__defaults__, function.__kwdefaults__, vars(function)))
        self._add_variables(variables, names, write_only_names(code), entered=set())

    def _add_variables(
        self, variables: dict[str, object], names: set[str], write_only: set[str], entered: set[str]
    ) -> None:
        """Of a Python module among them, adds the members that have one of the `names` that the code uses."""
        for name, value in variables.items():
            if is_log(name, value, write_only):
                continue
            self._add((name, value))
            if isinstance(value, ModuleType) and value.__name__ not in entered:
                entered.add(value.__name__)
                self._add_variables(_members_of_module(value, names), names, write_only, entered)


def _bytes_of(tensor: Tensor) -> bytes | memoryview:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if not is_ordinary(tensor):
        raise CannotFingerprint(f"the values of a {type(tensor).__name__}")
    if tensor.is_meta:
        return b""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,))  # a single element is contiguous at any stride
    return np.from_dlpack(flat.view(torch.uint8)).data


def _state_of(item: Any) -> object:
    """Simpler objects that say all about this one."""
    kind = type(item)
    if kind is MethodType:
        return item.__func__, item.__self__
    if kind is BuiltinFunctionType:
        return item.__module__, item.__qualname__, item.__self__
    if isinstance(item, (staticmethod, classmethod)):
        return item.__func__
    if isinstance(item, property):
        return item.fget, item.fset
    if isinstance(item, cached_property):
        return item.func
    if isinstance(item, weakref.ref):
        return item()
    if isinstance(item, torch.ScriptObject) and (weights := packed_tensors(item)):
        return weights, _convolution_settings(item)
    if isinstance(item, torch.jit.ScriptModule):
        return "scripted", item._c, list(item._modules.keys())
    if isinstance(item, nn.Module):
        return kind, _attributes(item)
    if hasattr(item, "__wrapped__") and kind.__module__ == "functools":  # such as an lru_cache
        return item.__wrapped__
    return _pickled_state(item)


def _pickled_state(item: object) -> tuple[object, ...]:
    """What pickle would store is an object's whole state; what it refuses has hidden state."""
    try:
        recipe = item.__reduce_ex__(_PICKLE_PROTOCOL)
        if isinstance(recipe, str):  # the name of a global
            return type(item), recipe
        constructor, arguments, *optional = recipe
        state = optional[:1]
        list_and_dict_items = [list(items or ()) for items in optional[1:3]]
    except Exception:
        raise CannotFingerprint(f"an object of type {type(item).__qualname__}") from None
    if state and hasattr(item, "__dict__"):
        # A `__getstate__` may drop attributes that steer the run, so they are taken from the object itself.
        only_repeats_attributes = isinstance(state[0], dict) and state[0].keys() <= vars(item).keys()
        state = [(_attributes(item), None if only_repeats_attributes else state[0])]
    return type(item), constructor, arguments, *state, *list_and_dict_items


def _attributes(item: object) -> list[tuple[str, object]]:
    attributes = []
    for name, value in vars(item).items():
        if "_hooks" in name and isinstance(value, dict):
            value = list(value.values())  # their keys count up through the process
        if name not in _DIFFERS_BY_PROCESS:
            attributes.append((name, value))
    return attributes


def _script_code(function: Any) -> list[str]:
    """Its graph, without the comments that give file paths."""
    return [line.partition(" # ")[0] for line in str(function.inlined_graph).splitlines()]


def _convolution_settings(packed: Any) -> list[object]:
    return [packed._get_method(name)() for name in _CONVOLUTION_SETTINGS if packed._has_method(name)]


def _members(kind: type) -> dict[str, object]:
    return {name: member for name, member in vars(kind).items() if not _is_machinery(name, member)}


def _is_machinery(name: str, member: object) -> bool:
    if name in _MACHINERY_NAMES or type(member).__name__ in _MACHINERY_TYPES:
        return True
    return name.startswith("__") and not isinstance(member, (FunctionType, staticmethod, classmethod))


def _members_of_own_class(kind: type) -> dict[str, object]:
    members = _members(kind)
    unwrapped = (getattr(member, "__func__", member) for member in members.values())
    write_only = write_only_in_all([each.__code__ for each in unwrapped if isinstance(each, FunctionType)])
    return {name: member for name, member in members.items() if not is_log(name, member, write_only)}


def _members_of_module(module: ModuleType, names: set[str]) -> dict[str, object]:
    members = _named(vars(module), names)
    if library_stamp(module.__name__) is None:
        return members
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, _FOLLOWED_IN_LIBRARY_MODULES) or name == "environ"  # os.environ holds settings
    }


def _closure(function: FunctionType) -> dict[str, object]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            variables[name] = cell.cell_contents
    return variables


def _named(namespace: dict[str, object], names: set[str]) -> dict[str, object]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _of_types(variables: dict[str, object], types: tuple[type, ...]) -> dict[str, object]:
    return {name: value for name, value in variables.items() if isinstance(value, types)}
