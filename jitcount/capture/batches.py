"""Captures one batch after another. State carries over, as in the user's own loop, until the end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from jitcount.capture.base.snapshot import RandomState, Snapshot
from jitcount.capture.base.tree import ModuleTree
from jitcount.capture.forward import bypass_parallel_wrappers, explain, isolated
from jitcount.capture.kernels.activity import ActivityOptions
from jitcount.capture.session import Session
from jitcount.errors import BadValueError
from jitcount.graph import Graph


@contextmanager
def batch_runner(
    model: nn.Module,
    activity: ActivityOptions | None,
    before_batch: Callable[[], Any] | None,
    contractions_only: bool,
) -> Iterator[Callable[[tuple[Any, ...], dict[str, Any]], Graph]]:
    original, random_state, tree = Snapshot(), RandomState(), ModuleTree(model)
    if any(tensor.is_meta for tensor in original.add(model)):
        raise BadValueError("evaluate runs the model for real, but it is on the meta device")
    model_memory = original.memory_ids()

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
        batch = Snapshot()
        inputs = batch.add((args, kwargs))
        batch_memory = batch.memory_ids()

        def guardian(memory: Any) -> Snapshot | None:
            # State that earlier batches made needs no backup, and keeping one would grow with the data set.
            return original if id(memory) in model_memory else batch if id(memory) in batch_memory else None

        try:
            with isolated("all"), original.guarding_data():
                session = Session(tree, activity, "input", keep_calls=False)
                session.storages.declare(original.tensors, "buffer")
                session.observer.contractions_only = contractions_only
                session.storages.declare(inputs, "input")
                session.observer.guardian = guardian
                with session.observing():
                    if before_batch is not None:
                        before_batch()
                        session.observer.ops.clear()
                    try:
                        session.check_result(model(*args, **kwargs))
                    except Exception as error:
                        raise explain(session, error)  # noqa: B904
                session.storages.stop()
                return session.graph(session.observer.ops)
        finally:
            batch.restore()

    try:
        bypass_parallel_wrappers(tree)
        yield run
    finally:
        original.restore()
        random_state.restore()
