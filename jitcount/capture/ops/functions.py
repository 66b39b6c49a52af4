"""The torch function calls of a recorded block, as the graph's upper level."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, reduce
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, get_testing_overrides, resolve_name

from jitcount.capture.base.describe import describe
from jitcount.capture.base.patching import patched, unobserved
from jitcount.capture.kernels.observer import Observer
from jitcount.errors import BadValueError
from jitcount.graph import Call, Op, Schema

# What they run belongs to many modules and phases, so it stays at the top level.
_DRIVERS = ("torch.Tensor.backward", "torch.autograd.backward", "torch.autograd.grad")


def _name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return function._schema.name
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name
    if getattr(function, "__qualname__", "").startswith(("TensorBase.", "Tensor.")):
        return f"torch.Tensor.{function.__name__}"
    return resolve_name(function) or f"{getattr(function, '__module__', None) or 'torch'}.{function.__name__}"


def function_name(function: Any) -> str:
    """One name for a function, though `torch.conv2d` is also `torch.nn.functional.conv2d`."""
    if isinstance(function, str):
        try:
            function = reduce(getattr, function.split(".")[1:], torch)
        except AttributeError:
            raise BadValueError(f"torch has no function {function}") from None
    return _name(function)


@cache
def _signature(function: Any) -> inspect.Signature | None:
    """Built-in functions have none, but torch keeps stand-ins for them."""
    for candidate in (function, get_testing_overrides().get(function)):
        with suppress(TypeError, ValueError):
            return inspect.signature(candidate)  # type: ignore[arg-type]
    return None


def _named_arguments(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    signature = _signature(function)
    if signature is not None and "args" not in signature.parameters:
        with suppress(TypeError):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return dict(bound.arguments)
    return {**{f"argument_{index}": each for index, each in enumerate(args)}, **kwargs}


class FunctionRecorder(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        resolve_name(torch.add)  # torch builds its tables of functions once, and must not see our patches

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        observer, kwargs = self._observer, kwargs or {}
        if (
            observer.busy
            or getattr(func, "__name__", "__get__") == "__get__"
            or (name := _name(func)) in _DRIVERS
        ):
            return func(*args, **kwargs)
        with unobserved():
            arguments = {key: describe(each) for key, each in _named_arguments(func, args, kwargs).items()}
        outer, kernels = observer.ops, list[Op]()
        observer.ops, result = kernels, None
        try:
            result = func(*args, **kwargs)
            return result
        finally:
            observer.ops = outer
            if kernels:
                with unobserved():
                    outputs = tuple(map(describe, result if isinstance(result, tuple) else (result,)))
                call = Call(Schema(name, tuple(arguments)), tuple(arguments.values()), outputs)
                outer.append(Op(call, kernels[0].scope, kernels[0].phase, children=kernels))

    @contextmanager
    def running(self) -> Iterator[None]:
        has_override = torch.overrides.has_torch_function

        def has_own_override(arguments: Any) -> bool:
            """torch's attention layers leave their fast path under any mode, which would change results."""
            with (
                torch.overrides._pop_mode_temporarily()
                if torch._C._len_torch_function_stack()
                else nullcontext()
            ):
                return has_override(arguments)

        with patched(torch.overrides, has_torch_function=has_own_override), self:
            yield
