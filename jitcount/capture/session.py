"""The parts that every capture has, and the graph that they add up to."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from jitcount.capture.base.describe import tensors_in
from jitcount.capture.base.patching import unobserved
from jitcount.capture.base.storages import Storages, memory_of
from jitcount.capture.base.tree import ModuleTree
from jitcount.capture.kernels.activity import ActivityOptions
from jitcount.capture.kernels.observer import Observer
from jitcount.capture.kernels.readers import watching_reads
from jitcount.capture.kernels.scopes import Scopes
from jitcount.graph import Graph, Op, Role, Run
from jitcount.version import __version__


class Session:
    def __init__(
        self,
        tree: ModuleTree,
        activity: ActivityOptions | None,
        unknown_role: Role,
        keep_existing: bool = False,
        keep_calls: bool = True,
    ) -> None:
        self.tree = tree
        self.storages = Storages(unknown_role, keep_existing)
        with unobserved():
            self.storages.declare(tree.parameters, "parameter")
            self.storages.declare(tree.buffers, "buffer")
        self.scopes = Scopes(tree, self.storages, keep_calls)
        self.observer = Observer(self.scopes, self.storages, activity)
        self.run = Run(activity=bool(activity))

    @contextmanager
    def observing(self, explain_failures: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.jit.optimized_execution(False))  # a fuser's kernels are not seen
            stack.enter_context(self.scopes.watching(explain_failures))
            stack.enter_context(watching_reads(self.observer))
            stack.enter_context(self.observer.running())
            yield

    def check_result(self, result: Any) -> None:
        """A result that no kernel wrote may have been made by something that we cannot see."""
        with unobserved():
            for tensor in tensors_in(result):
                tracked = self.storages.live.get(id(memory_of(tensor)))
                if tracked is not None and tracked.blank is not None:
                    self.observer.check_blank(tracked)

    def graph(self, ops: list[Op]) -> Graph:
        run, tree = self.run, self.tree
        run.existing_bytes = {role: nbytes for role, nbytes in self.storages.held.items() if nbytes}
        run.versions = {
            "jitcount": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        }
        run.gaps = sorted(self.scopes.gaps)
        return Graph(
            tree.modules, tree.aliases, tree.parameter_sizes, self.scopes.table, ops, self.scopes.calls, run
        )
