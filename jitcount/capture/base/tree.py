"""The model's modules and parameters as plain data.

A module may be shared, and so have several names, or even contain itself. A weight may be tied. Each is
listed once, and a module under the first name that reaches it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn

from jitcount.capture.base.describe import describe
from jitcount.errors import BadTypeError
from jitcount.graph import Module
from jitcount.values import Value

_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict)
_NO_PARENT = -1


class ModuleTree:
    """One model, or several under an unnamed root."""

    def __init__(self, root: nn.Module | Mapping[str, nn.Module]) -> None:
        self.modules: list[Module] = []
        self.aliases: dict[str, int] = {}  # every name of every module, with its index in `modules`
        self.index: dict[int, int] = {}  # the same, by the module's id
        self.objects: list[nn.Module] = []  # an unnamed root is not among them
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.parameter_sizes: list[int] = []  # of packed weights too, which are not in `parameters`
        self._size_index: dict[int, int] = {}  # into `parameter_sizes`, by the parameter's id
        if isinstance(root, nn.Module):
            self._visit(root, "", _NO_PARENT, in_script=False, ancestors=())
        else:
            unnamed = Module("", (), watched=False)
            self.modules.append(unnamed)
            self.aliases[""] = 0
            for name, model in root.items():
                unnamed.children.append(self._visit(model, name, 0, in_script=False, ancestors=()))

    def count_lazy_parameters(self) -> None:
        """Takes the sizes again, now that lazy modules have run."""
        for parameter in self.parameters:
            self.parameter_sizes[self._size_index[id(parameter)]] = _size(parameter)

    def _visit(
        self, module: nn.Module, name: str, parent: int, in_script: bool, ancestors: tuple[int, ...]
    ) -> int:
        """Returns the module's index. A shared module is walked again, for its descendants' other names."""
        is_new = id(module) not in self.index
        if is_new:
            self._add(module, name, parent, in_script)
        index = self.aliases[name] = self.index[id(module)]
        if not module._modules or index in ancestors:
            return index
        prefix = f"{name}." if name else ""
        in_script = in_script or isinstance(module, torch.jit.ScriptModule)
        ancestors = (*ancestors, index)
        children = [
            self._visit(child, prefix + key, index, in_script, ancestors)
            for key, child in module._modules.items()
            if child is not None
        ]
        if is_new:
            self.modules[index].children = children
        return index

    def _add(self, module: nn.Module, name: str, parent: int, in_script: bool) -> None:
        kind: type = type(module)
        parameters = self._add_parameters(module)
        if _is_quantized(kind):
            for weight in _packed_weights(module):
                parameters.append(len(self.parameter_sizes))
                self.parameter_sizes.append(weight.numel)
        self.buffers += [buffer for _, buffer in module._buffers.items() if buffer is not None]
        training = bool(getattr(module, "training", False))
        watched = not in_script and _can_be_called(kind)  # TorchScript calls children without Python
        self.index[id(module)] = len(self.modules)
        self.objects.append(module)
        self.modules.append(Module(name, class_names(kind), parent, [], parameters, training, watched))

    def _add_parameters(self, module: nn.Module) -> list[int]:
        """Returns where the module's own parameters are in `parameter_sizes`."""
        indices = []
        for _, parameter in module._parameters.items():  # a scripted module's has no values()
            if parameter is None:
                continue
            if id(parameter) not in self._size_index:
                self._size_index[id(parameter)] = len(self.parameter_sizes)
                self.parameters.append(parameter)
                self.parameter_sizes.append(_size(parameter))
            indices.append(self._size_index[id(parameter)])
        return indices


def check_model(model: object) -> None:
    """Raises unless it is a module."""
    if not isinstance(model, nn.Module):
        hint = "call the class first" if isinstance(model, type) else "jitcount.record() counts any code"
        raise BadTypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}; {hint}")


def named_modules(root: nn.Module | Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Each module under each of its names. An unnamed root is no module, and is left out."""
    tree = ModuleTree(root)
    by_index = {tree.index[id(module)]: module for module in tree.objects}
    return {name: by_index[index] for name, index in tree.aliases.items() if index in by_index}


@cache
def class_names(kind: type) -> tuple[str, ...]:
    """The qualified names of a module's class and of its bases, as far as `nn.Module`."""
    bases = (base for base in kind.__mro__ if issubclass(base, nn.Module))
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in bases)


@cache
def is_untraceable(kind: type) -> bool:
    """Scripted modules and packed weights must be registered with a trace, and ours has no module."""
    return _is_quantized(kind) or issubclass(kind, torch.jit.ScriptModule)


@cache
def _can_be_called(kind: type[nn.Module]) -> bool:
    """False for classes that only contain other modules or weights."""
    if issubclass(kind, torch.jit.ScriptModule):  # their classes raise when asked for `forward`
        return True
    if issubclass(kind, _PARAMETER_CONTAINERS) or kind.__name__.endswith("PackedParams"):
        return False
    return kind.forward is not nn.Module.forward


@cache
def _is_quantized(kind: type) -> bool:
    return any(name.startswith("torch.ao.nn.") and ".quantized." in name for name in class_names(kind))


def _packed_weights(module: nn.Module) -> list[Value]:
    """The weights that a quantized module keeps where `parameters()` does not look."""
    weights: list[Value] = []
    for attribute in vars(module).values():
        if isinstance(attribute, torch.ScriptObject):
            weights += describe(attribute).items
    if "Embedding" in type(module).__name__:
        return weights[:1]  # the others are the table's scales and zero points
    return weights


def _size(parameter: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
