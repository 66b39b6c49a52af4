"""Where an analysis gets its graph: from a model, once and lazily, or ready-made."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitcount.errors import BadTypeError, BadValueError, JitcountError, NotCapturedError, check_name
from jitcount.graph import Graph

ENGINES = ("auto", "jit", "dispatch")


class Arguments(NamedTuple):
    """Inputs that are partly positional and partly keywords."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Source:
    """A graph that exists already. Sibling analyses share their source."""

    captured: Graph | None = None
    warned: set[str] = field(default_factory=set)

    def graph(self, activity: bool, tracer_warnings: str) -> Graph:
        graph = self.captured
        if graph is None:
            raise JitcountError("a recording can be queried only after its `with` block has ended")
        if activity and not graph.run.activity:
            how = (
                "record again with `jitcount.record(..., activity=True)`"
                if graph.run.recorded
                else "rerun with `save(path, activity=True)`, or `jitcount run --crossbar --save FILE`"
            )
            raise NotCapturedError(f"spike activity was not captured; {how}")
        return graph

    def can_capture_activity(self) -> bool:
        return False

    def modules(self) -> Mapping[str, Any]:
        """Each name of each module, with the module itself where there is one."""
        return dict.fromkeys(self.graph(False, "none").aliases)

    def name_of(self, module: Any) -> str:
        for name, candidate in self.modules().items():
            if candidate is module:
                return name
        raise BadValueError(f"this {type(module).__name__} is no part of the analysed model")

    def again(self, model: Any, inputs: Any) -> Source:
        if model is None and inputs is None:
            return self
        if model is None or inputs is None:
            raise NotCapturedError("this analysis has no model and inputs of its own; pass both to copy()")
        return ModelSource(model=model, inputs=inputs)


@dataclass(eq=False)
class ModelSource(Source):
    model: Any = None
    inputs: Any = ()
    engine: str = "auto"
    weightless: bool = True
    cache: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_model(self.model)
        check_name("engine", self.engine, ENGINES)
        if not isinstance(self.cache, (str, os.PathLike, type(None))):
            raise BadTypeError(f"cache must be the path of a folder, not {self.cache!r}")

    def graph(self, activity: bool, tracer_warnings: str) -> Graph:
        if self.captured is None or (activity and not self.captured.run.activity):
            from jitcount.capture.forward import Request, capture
            from jitcount.capture.kernels.activity import ActivityOptions

            wanted = ActivityOptions() if activity else None
            args, kwargs = split_inputs(self.inputs)
            request = Request(self.model, args, kwargs, self.engine, self.weightless, wanted, tracer_warnings)
            if self.cache is None:
                self.captured = capture(request).graph
            else:
                from jitcount.cache.lookup import capture_through_cache

                self.captured = capture_through_cache(request, self.cache)
        return self.captured

    def can_capture_activity(self) -> bool:
        from jitcount.capture.base.describe import tensors_in

        tensors = [*self.model.parameters(), *self.model.buffers(), *tensors_in(self.inputs)]
        return not any(tensor.is_meta for tensor in tensors)

    def modules(self) -> Mapping[str, Any]:
        return named_modules(self.model)

    def again(self, model: Any, inputs: Any) -> Source:
        return ModelSource(
            model=self.model if model is None else model,
            inputs=self.inputs if inputs is None else inputs,
            engine=self.engine,
            weightless=self.weightless,
            cache=self.cache,
        )


def named_modules(root: Any) -> dict[str, Any]:
    from jitcount.capture.base import tree

    return {"": None, **tree.named_modules(root)}


def check_model(model: Any) -> None:
    from jitcount.capture.base import tree

    tree.check_model(model)


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is the arguments, a mapping the keywords, and anything else the one argument."""
    if isinstance(inputs, Arguments):
        return inputs
    if isinstance(inputs, Mapping):
        if not all(isinstance(key, str) for key in inputs):
            raise BadTypeError(
                "a mapping of inputs gives keywords, so its keys must be strings; or pass `(mapping,)`"
            )
        return (), dict(inputs)
    is_arguments = isinstance(inputs, tuple) and type(inputs).__name__ != "PackedSequence"
    return (tuple(inputs) if is_arguments else (inputs,)), {}
