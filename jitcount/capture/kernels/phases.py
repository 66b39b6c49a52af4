"""Tells forward from backward and optimizer, and charges backward kernels to the modules that caused them."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from jitcount.capture.base.describe import tensors_in
from jitcount.capture.base.patching import patched, unobserved
from jitcount.capture.base.storages import Tracked, memory_of
from jitcount.capture.session import Session
from jitcount.graph import Op, Phase

_current_node: Any = torch._C._current_autograd_node
_next_node_number: Any = torch.autograd._get_sequence_nr
_REMEMBERED_CHANGES = 1 << 16  # when only totals are kept


class Phases:
    """Autograd numbers its nodes in order, so noting the number at each change of scope places every node."""

    def __init__(self, session: Session, bounded: bool) -> None:
        self._scopes, self._storages, self._bounded = session.scopes, session.storages, bounded
        self._numbers, self._owners = array("q", [_next_node_number()]), array("q", [0])
        self._next_number = self._numbers[0]  # as of the last kernel
        self._users: dict[int, int] = {}  # by a parameter's storage: the scope that last used it
        self._phase: Phase = "forward"
        self.saw_older_nodes = False

    def _note_scope(self) -> None:
        self._assign_nodes(_next_node_number(), self._scopes.current)

    def _assign_nodes(self, number: int, scope: int) -> None:
        """Nodes from this number on belong to this scope."""
        if number == self._numbers[-1]:
            self._owners[-1] = scope
            return
        self._numbers.append(number)
        self._owners.append(scope)
        if self._bounded and len(self._numbers) > 2 * _REMEMBERED_CHANGES:
            del self._numbers[:_REMEMBERED_CHANGES], self._owners[:_REMEMBERED_CHANGES]

    def _scope_of(self, node: Any) -> int:
        position = bisect_right(self._numbers, node._sequence_nr())
        self.saw_older_nodes |= position == 0
        return self._owners[position - 1] if position else 0

    def place(self, op: Op, inputs: list[Tracked], made: list[Tracked]) -> None:
        node = _current_node()
        first_new, self._next_number = max(self._next_number, self._numbers[-1]), _next_node_number()
        if node is None or self._phase == "recompute":
            op.phase = self._phase
            if op.phase == "forward":
                for tracked in inputs:
                    if tracked.storage.role == "parameter":
                        self._users[tracked.key] = op.scope
        elif isinstance(node, torch._C._functions.AccumulateGrad):
            op.phase = "backward" if self._phase == "forward" else self._phase
            op.scope = self._users.get(id(memory_of(node.variable)), 0)
            for tracked in made:
                self._storages.reassign(tracked, "gradient")
        else:
            op.phase, op.scope = "backward", self._scope_of(node)
            if first_new < self._next_number:  # under create_graph, a backward kernel makes nodes of its own
                self._assign_nodes(first_new, op.scope)
                self._note_scope()

    def _as(self, phase: Phase, function: Callable[..., Any], scope: int | None = None) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            outer_phase, outer_scope = self._phase, self._scopes.current
            self._phase = phase
            self._scopes.move_to(outer_scope if scope is None else scope)
            try:
                return function(*args, **kwargs)
            finally:
                self._phase = outer_phase
                self._scopes.move_to(outer_scope)

        return run

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """A closure's work is the model's, though the optimizer calls it."""
        self._phase = "optimizer"
        self._claim_memory(optimizer)
        args = tuple(
            self._as("forward", each) if i == 1 and callable(each) else each for i, each in enumerate(args)
        )
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._as("forward", kwargs["closure"])}
        return args, kwargs

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._phase = "forward"
        self._claim_memory(optimizer)

    def _claim_memory(self, optimizer: Any) -> None:
        with unobserved():
            gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
            for role, tensors in (("optimizer", list(optimizer.state.values())), ("gradient", gradients)):
                for tensor in tensors_in(tensors):
                    self._storages.reassign(self._storages.find(tensor, "input"), role)  # type: ignore[arg-type]

    @contextmanager
    def watching(self) -> Iterator[None]:
        checkpoint: Any = torch.utils.checkpoint
        new_frame, reentrant = checkpoint._CheckpointFrame.__init__, checkpoint.CheckpointFunction.forward

        def frame_with_scope(frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
            new_frame(frame, self._as("recompute", recompute, self._scopes.current), *args, **kwargs)

        def reentrant_with_scope(context: Any, function: Any, *args: Any) -> Any:
            result = reentrant(context, function, *args)
            context.run_function = self._as("recompute", function, self._scopes.current)
            return result

        self._scopes.on_change = self._note_scope
        with ExitStack() as stack:
            # Node numbers and modes belong to one thread, and CUDA's backward would run in another.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(patched(checkpoint._CheckpointFrame, __init__=frame_with_scope))
            stack.enter_context(
                patched(checkpoint.CheckpointFunction, forward=staticmethod(reentrant_with_scope))
            )
            stack.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_step).remove)
            yield
