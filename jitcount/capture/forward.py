"""Captures one forward pass, and leaves the model and its inputs as they were."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from jitcount.capture.base.describe import is_ordinary, is_strided, map_leaves, summarise
from jitcount.capture.base.patching import CAPTURE_LOCK
from jitcount.capture.base.snapshot import RandomState, Snapshot
from jitcount.capture.base.storages import Tracked
from jitcount.capture.base.tree import ModuleTree
from jitcount.capture.kernels.activity import ActivityOptions
from jitcount.capture.kernels.observer import outer_captures_suspended
from jitcount.capture.ops.tracer import Tracer
from jitcount.capture.session import Session
from jitcount.capture.weightless.skipping import StartAgainForReal, Weightless, give_addresses_to_meta_tensors
from jitcount.errors import ModelError, TracerError, ValuesAbsentError
from jitcount.graph import Graph

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(frozen=True)
class Request:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    engine: str = "auto"
    weightless: bool = True
    activity: ActivityOptions | None = None
    tracer_warnings: str = "no_tracer_warning"


@dataclass(frozen=True)
class Captured:
    graph: Graph
    read_values: bool  # the graph may differ for other values of the same shapes
    repeatable: bool  # it did not depend on random numbers


def capture(request: Request) -> Captured:
    with isolated(request.tracer_warnings), _lazy_modules_initialised(request):
        if request.engine == "dispatch":
            return _weightless_if_possible(request, None)
        try:
            return _weightless_if_possible(request, Tracer)
        except ValuesAbsentError:
            raise
        except Exception as error:
            failure = (error.__cause__ or error) if isinstance(error, ModelError) else error
        # If this raises too, the fault is the model's.
        captured = _weightless_if_possible(request, None)
        cause = f"{type(failure).__name__}: {_first_line(failure)}"
        if request.engine == "jit":
            raise TracerError(
                f"the JIT tracer failed ({cause}); engine='dispatch' counts this model"
            ) from failure
        captured.graph.run.notes.append(f"The JIT tracer failed ({cause}), so the dispatch engine was used.")
        return captured


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")[:200]


@contextmanager
def isolated(tracer_warnings: str) -> Iterator[None]:
    with CAPTURE_LOCK, outer_captures_suspended(), torch.no_grad(), warnings.catch_warnings():
        if tracer_warnings == "none":
            warnings.simplefilter("ignore")
        elif tracer_warnings == "no_tracer_warning":
            warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        yield


def _weightless_if_possible(request: Request, tracer: type[Tracer] | None) -> Captured:
    try:
        return _Attempt(request).run(tracer)
    except StartAgainForReal as signal:
        reason = str(signal)
    captured = _Attempt(replace(request, weightless=False)).run(tracer)
    captured.graph.run.notes.append(f"It ran for real, because {reason}.")
    return captured


@contextmanager
def _lazy_modules_initialised(request: Request) -> Iterator[None]:
    """Gives lazy modules their weights in a first pass, which is not counted, and takes them back after."""
    lazy = _lazy_modules(request.model)
    if not lazy:
        yield
        return
    snapshot = Snapshot()
    snapshot.add(request.model)
    try:
        with snapshot.guarding_data():
            _Attempt(replace(request, weightless=False, activity=None), lazy).run(None)
        yield
    finally:
        snapshot.restore()


def _lazy_modules(model: nn.Module) -> list[nn.Module]:
    found, pending, seen = [], [model], set()
    while pending:
        module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            pending += [child for _, child in module._modules.items()]  # type: ignore[misc]
            if isinstance(module, LazyModuleMixin) and hasattr(module, "_initialize_hook"):
                found.append(module)
    return found  # type: ignore[return-value]


def bypass_parallel_wrappers(tree: ModuleTree) -> None:
    """Calls the wrapped module directly: threads cannot be observed, and other ranks may not take part."""
    for wrapper in tree.objects:
        if isinstance(wrapper, _PARALLEL):

            def forward(*args: Any, _wrapper: Any = wrapper, **kwargs: Any) -> Any:
                if _wrapper.device_ids:
                    device = next(_wrapper.parameters(), torch.empty(0)).device
                    args, kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: tensor.to(device))
                return _wrapper.module(*args, **kwargs)

            vars(wrapper)["forward"] = forward


def explain(session: Session, error: Exception) -> Exception:
    """The error to raise for one that came out of the model."""
    failure = session.scopes.failure
    session.scopes.failure = None
    where = failure[1] if failure else "the model failed"
    explained = ModelError(f"{where}: {type(error).__name__}: {error}")
    explained.__cause__ = error
    return explained


class _Attempt:
    """One run of the model."""

    def __init__(self, request: Request, may_change: list[nn.Module] | None = None) -> None:
        self._request = request
        self._args, self._kwargs = list(request.args), dict(request.kwargs)
        self._snapshot = snapshot = Snapshot()
        for module in may_change or ():
            snapshot.exclude(module, *module._parameters.values(), *module._buffers.values())
        snapshot.add(request.model)
        self._inputs = snapshot.add((self._args, self._kwargs))
        self._weightless: Weightless | None = None
        self._survivors: list[Tracked] | None = None

    def run(self, tracer: type[Tracer] | None) -> Captured:
        random_state, session = RandomState(), None
        error: BaseException | None = None
        try:
            torch.clear_autocast_cache()  # its casts are part of the cost, and ours must not stay in it
            session = self._prepare()
            graph = self._observe(session, tracer)
            observer = session.observer
            random = random_state.changed_outside_torch() or (observer.drew_random and observer.read_values)
            read_values = observer.read_values or graph.run.activity
            repeatable = not random and not (observer.drew_random and graph.run.activity)
        except BaseException as caught:
            error = caught
            raise
        finally:
            self._snapshot.restore()
            random_state.restore()
            torch.clear_autocast_cache()
            if session is not None:
                self._clean_up(session, error)
        if self._weightless is not None:
            graph.run.weightless = self._weightless.reason is None
            if self._weightless.reason:
                graph.run.notes.append(f"It ran for real, because {self._weightless.reason}.")
        return Captured(graph, read_values, repeatable)

    def _prepare(self) -> Session:
        request, snapshot = self._request, self._snapshot
        stand_ins = give_addresses_to_meta_tensors(snapshot)
        if stand_ins and request.activity:
            raise ValuesAbsentError(
                "spike activity needs real values, but the model or its inputs are on the meta device"
            )
        self._tensors = [stand_ins.get(id(tensor), tensor) for tensor in snapshot.tensors]
        weightless = bool(stand_ins) or (request.weightless and not request.activity)
        tree = ModuleTree(request.model)
        bypass_parallel_wrappers(tree)
        session = Session(tree, request.activity, "buffer", keep_existing=weightless)
        session.storages.declare([stand_ins.get(id(tensor), tensor) for tensor in self._inputs], "input")
        for stand_in in stand_ins.values():
            session.storages.mark_absent(session.storages.find(stand_in))
        session.observer.guardian = lambda memory: snapshot
        session.run.inputs = summarise(request.args, request.kwargs)
        if weightless:
            self._weightless = session.observer.weightless = Weightless(session.observer, snapshot)
        return session

    def _observe(self, session: Session, tracer_class: type[Tracer] | None) -> Graph:
        def run_model() -> None:
            try:
                result = self._request.model(*self._args, **self._kwargs)
            except Exception as error:
                self._raise_if_fatal()
                raise explain(session, error)  # noqa: B904
            self._raise_if_fatal()
            session.check_result(result)
            self._survivors = session.storages.stop()

        with ExitStack() as stack:
            stack.enter_context(self._snapshot.guarding_data())
            if self._weightless is not None and torch.are_deterministic_algorithms_enabled():
                stack.enter_context(_empty_tensors_untouched())
            if tracer_class is None:
                with session.observing():
                    run_model()
                return session.graph(session.observer.ops)
            tracer = session.observer.tracer = tracer_class()
            session.run.engine = "jit"
            inputs = [
                each
                for each in self._tensors
                if not is_lazy(each) and (is_ordinary(each) or not is_strided(each)) and not each.is_nested
            ]
            return session.graph(tracer.trace(run_model, inputs, session))

    def _raise_if_fatal(self) -> None:
        if self._weightless is not None and self._weightless.fatal is not None:
            raise self._weightless.fatal

    def _clean_up(self, session: Session, error: BaseException | None) -> None:
        survivors = session.storages.stop() if self._survivors is None else self._survivors
        if self._weightless is None:
            return
        if any(not each.computed for each in survivors):
            cause = error
            while cause is not None:  # the frames of a failed run hold uncomputed tensors
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__
            self._weightless.settle_leaks(
                survivors, may_compute=error is None or isinstance(error, Exception)
            )
        session.observer.weightless = session.storages.existing = None


@contextmanager
def _empty_tensors_untouched() -> Iterator[None]:
    fills = torch._C._get_deterministic_fill_uninitialized_memory()
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    finally:
        torch._C._set_deterministic_fill_uninitialized_memory(fills)
