"""The model's modules and parameters as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from jitcount.capture.base.describe import describe
from jitcount.graph import Module
from jitcount.values import Value

_CONTAINERS = (nn.ParameterList, nn.ParameterDict)


@cache
def class_names(kind: type) -> tuple[str, ...]:
    bases = (base for base in kind.__mro__ if issubclass(base, nn.Module))
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in bases)


@cache
def _is_callable(kind: Any) -> bool:
    no_forward = kind.forward is nn.Module.forward
    return not no_forward and not issubclass(kind, _CONTAINERS) and not kind.__name__.endswith("PackedParams")


@cache
def _is_quantized(kind: Any) -> bool:
    return any(name.startswith("torch.ao.nn.") and ".quantized." in name for name in class_names(kind))


@cache
def is_untraceable(kind: Any) -> bool:
    """Scripted modules and packed weights must be registered with a trace, and ours has no module."""
    return issubclass(kind, torch.jit.ScriptModule) or _is_quantized(kind)


def _packed_weights(module: Any) -> list[Value]:
    """The weights that a quantized module keeps where `parameters()` does not look."""
    packed = [value for value in vars(module).values() if isinstance(value, torch.ScriptObject)]
    tensors = [item for each in packed for item in describe(each).items]
    # A packed embedding table also lists its scales and zero points.
    return tensors[:1] if "Embedding" in type(module).__name__ else tensors


def _size(parameter: Tensor) -> int:
    return 0 if isinstance(parameter, nn.UninitializedParameter) else parameter.numel()


class ModuleTree:
    """One model, or several under an unnamed root."""

    def __init__(self, root: nn.Module | Mapping[str, nn.Module]) -> None:
        self.modules: list[Module] = []
        self.aliases: dict[str, int] = {}
        self.index: dict[int, int] = {}  # by the module's id
        self.objects: list[nn.Module] = []
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.parameter_sizes: list[int] = []
        self._parameter_index: dict[int, int] = {}
        if isinstance(root, nn.Module):
            self._visit(root, "", -1, True, ())
        else:
            self.modules.append(Module("", (), watched=False))
            self.aliases[""] = 0
            self.modules[0].children = [self._visit(each, name, 0, True, ()) for name, each in root.items()]

    def count_lazy_parameters(self) -> None:
        """Takes the sizes again, now that lazy modules have run."""
        for parameter in self.parameters:
            self.parameter_sizes[self._parameter_index[id(parameter)]] = _size(parameter)

    def _visit(self, module: nn.Module, name: str, parent: int, watched: bool, path: tuple[int, ...]) -> int:
        index = self.index.get(id(module))
        is_new = index is None
        if index is None:
            index = self.index[id(module)] = len(self.modules)
            self._add(module, name, parent, watched)
        self.aliases[name] = index
        if module._modules and index not in path:
            prefix, path = f"{name}." if name else "", (*path, index)
            watched = watched and not isinstance(module, torch.jit.ScriptModule)
            children = [
                self._visit(child, prefix + key, index, watched, path)
                for key, child in module._modules.items()
                if child is not None
            ]
            if is_new:
                self.modules[index].children = children
        return index

    def _add(self, module: nn.Module, name: str, parent: int, watched: bool) -> None:
        kind: Any = type(module)
        own = []
        for _, parameter in module._parameters.items():
            if parameter is not None:
                if id(parameter) not in self._parameter_index:
                    self._parameter_index[id(parameter)] = len(self.parameter_sizes)
                    self.parameters.append(parameter)
                    self.parameter_sizes.append(_size(parameter))
                own.append(self._parameter_index[id(parameter)])
        if _is_quantized(kind):
            for weight in _packed_weights(module):
                own.append(len(self.parameter_sizes))
                self.parameter_sizes.append(weight.numel)
        self.buffers += [buffer for _, buffer in module._buffers.items() if buffer is not None]
        self.objects.append(module)
        watched = watched and (isinstance(module, torch.jit.ScriptModule) or _is_callable(kind))
        training = bool(getattr(module, "training", False))
        self.modules.append(Module(name, class_names(kind), parent, [], own, training, watched))
