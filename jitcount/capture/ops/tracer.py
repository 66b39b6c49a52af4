"""Runs the model under the JIT tracer, and hangs each kernel beneath the op that ran it."""

from __future__ import annotations

import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from jitcount.capture.base.describe import describe, dtype_name, is_strided
from jitcount.capture.base.facts import schema_from
from jitcount.capture.base.patching import (
    TensorBase,
    get_tracing_state,
    patched,
    set_tracing_state,
    shares_memory,
    unobserved,
)
from jitcount.capture.ops.stash import empty_stash
from jitcount.capture.session import Session
from jitcount.errors import TracerError
from jitcount.graph import Call, Op, Schema, walk
from jitcount.values import NONE, OPAQUE, Value

_STAND_IN = "prim::JitcountKernel"
_NODES_PER_LITERAL = 10
_CALLS = ("prim::PythonOp", "prim::CallFunction", "prim::CallMethod")
# A finished trace gives these aliases their main names, and users name handles after finished traces.
_MAIN_NAMES = {
    f"aten::{alias}{suffix}": f"aten::{name}{suffix}"
    for alias, name in (
        pair.split(":")
        for pair in """
        absolute:abs clip:clamp concat:cat concatenate:cat divide:div true_divide:div multiply:mul
        subtract:sub negative:neg linalg_matmul:matmul greater:gt greater_equal:ge less:lt less_equal:le
        not_equal:ne swapaxes:transpose swapdims:transpose moveaxis:movedim special_softmax:softmax
        special_log_softmax:log_softmax special_expit:sigmoid special_erf:erf ger:outer
        """.split()
    )
    for suffix in ("", "_")
}


class _Finished(BaseException):
    """Leaves the tracer before it removes dead code, which is work that ran all the same."""


def _variable_name(tensor: Tensor) -> str:
    """What the calling code names this tensor, for `debugName()`."""
    frame = sys._getframe(1)
    variables = frame.f_locals
    name = next((name for name, value in variables.items() if value is tensor and name != "self"), "")
    # Before Python 3.13 that was a copy which the frame keeps, and so it would delay frees.
    code = frame.f_code
    if type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED and "locals" not in code.co_names:
        variables.clear()
    return name


def _untraced(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        state = get_tracing_state()
        if not state:
            return method(*args, **kwargs)
        set_tracing_state(None)
        try:
            return method(*args, **kwargs)
        finally:
            set_tracing_state(state)

    return call


@cache
def _onnx_settings() -> Any:
    with suppress(ImportError):
        return importlib.import_module("torch.onnx._internal.torchscript_exporter._globals").GLOBALS
    return None


def _early_bindings(modules: list[nn.Module], function: Any) -> Iterator[Any]:
    """The closure cells in which torch.compile's wrappers keep their own reference to `function`."""
    for module in modules:
        for wrapper in (vars(module).get("forward"), vars(type(module)).get("forward")):
            if inspect.isroutine(wrapper) and hasattr(wrapper, "_torchdynamo_orig_callable"):
                for cell in getattr(wrapper, "__closure__", None) or ():
                    with suppress(ValueError):  # an empty cell
                        if cell.cell_contents is function:
                            yield cell


@contextmanager
def _hidden_from_model(modules: list[nn.Module]) -> Iterator[None]:
    """Sizes stay ints and `is_tracing()` stays False, so the model takes the path that it takes eagerly."""
    thread: int | None
    thread, is_tracing = threading.get_ident(), torch._C._is_tracing
    data: Any = Tensor.data
    sizes = {name: _untraced(getattr(TensorBase, name)) for name in ("size", "numel", "nelement", "stride")}

    def tracing_elsewhere() -> bool:
        return threading.get_ident() != thread and is_tracing()

    def traced_data(tensor: Tensor) -> Tensor:
        """Unknown to the tracer, `.data` would become a constant, and so never be freed."""
        alias = data.__get__(tensor)
        if get_tracing_state() and not tensor.requires_grad and is_strided(tensor):
            torch._C._set_value_trace(alias, torch._C._get_value_trace(tensor))  # type: ignore[attr-defined]
        return alias

    def state_elsewhere() -> Any:
        return None if threading.get_ident() == thread else get_tracing_state()

    with ExitStack() as stack:
        shape = property(_untraced(TensorBase.shape.__get__))
        stack.enter_context(patched(Tensor, shape=shape, data=property(traced_data, data.__set__), **sizes))
        stack.enter_context(
            patched(torch._C, _is_tracing=tracing_elsewhere, _get_tracing_state=state_elsewhere)
        )
        for cell in _early_bindings(modules, is_tracing):
            stack.callback(setattr, cell, "cell_contents", is_tracing)
            cell.cell_contents = tracing_elsewhere
        try:
            yield
        finally:
            thread = None  # a module that was imported meanwhile may have kept these functions


class Tracer:
    def __init__(self) -> None:
        self._state: Any = None
        self._graph: Any = None
        self._end: Any = None
        self._kernels: dict[Any, list[Op]] = {}  # by node
        self._scopes: dict[Any, int] = {}  # by node: the scope of the nodes after it
        self._paused_calls: set[Any] = set()
        self._values: dict[int, Value] = {}
        self._schemas: dict[Any, Schema] = {}
        self._last_stripped: Any = None

    def trace(self, run: Callable[[], None], tensors: list[Tensor], session: Session) -> list[Op]:
        """`tensors` become the trace's inputs; the tracer refuses constants that need gradients."""
        ops: list[Op] = []

        def traced(*_: Tensor) -> None:
            self._state = get_tracing_state()
            self._graph = self._state.graph()
            self._end = end = self._graph.return_node()
            self._last_stripped = end.prev()
            session.scopes.on_change = lambda: self._scopes.__setitem__(end.prev(), session.scopes.current)
            finished = False
            try:
                with _hidden_from_model(session.tree.objects), session.observing():
                    run()
                with unobserved():
                    ops.extend(self._convert())
                finished = True
            finally:
                if not finished or any(map(_may_be_stashed, session.observer.ops)):
                    set_tracing_state(self._state)
                    with torch._C._DisableTorchDispatch():
                        empty_stash()
            raise _Finished

        try:
            with ExitStack() as stack, suppress(_Finished):
                lookup = patched(torch.jit._trace, _create_interpreter_name_lookup_fn=lambda: _variable_name)
                stack.enter_context(lookup)
                if _onnx_settings() is not None:
                    # Inlining copies each autograd.Function's nodes, in time that grows with the graph.
                    stack.enter_context(patched(_onnx_settings(), autograd_inlining=False))
                torch.jit._get_trace_graph(traced, tuple(tensors))
        finally:
            set_tracing_state(None)
            session.scopes.on_change = None
            self._kernels.clear()
            self._scopes.clear()
            self._paused_calls.clear()
            self._state = self._graph = self._end = self._last_stripped = None
        if [op for op in walk(ops) if op.children is None] != session.observer.ops:
            raise TracerError("the trace does not account for every kernel that ran")
        return ops

    def attach(self, kernel: Op, outputs: list[Tensor], state: Any) -> None:
        node = self._end.prev()
        self._drop_python_stacks(node)
        if kernel.name == "aten::lift_fresh":
            _release_constant(node, outputs[0])
        # The tracer turns itself off inside an op, and gives the node its outputs afterwards.
        if not state and not node.outputsSize() and self._is_running(node, kernel):
            self._kernels.setdefault(node, []).append(kernel)
            return
        # No node stands for this kernel. It gets one, or its results would be kept as constants.
        results = [tensor for tensor in outputs if is_strided(tensor)]
        node = self._graph.insertNode(self._graph.create(_STAND_IN, len(results)))
        self._kernels[node] = [kernel]
        if not state:
            self._paused_calls.add(node)
        set_tracing_state(self._state)
        try:
            for tensor, value in zip(results, node.outputs()):
                value.inferTypeFrom(tensor)
                torch._C._set_value_trace(tensor, value)  # type: ignore[attr-defined]
        finally:
            set_tracing_state(None)

    def _drop_python_stacks(self, newest: Any) -> None:
        """The tracer keeps a Python stack, as text, on every node; it would be most of the trace's memory."""
        node = newest
        while node is not self._last_stripped:
            node.copyMetadata(self._end)
            node = node.prev()
        self._last_stripped = newest

    def _is_running(self, node: Any, kernel: Op) -> bool:
        earlier = self._kernels.get(node)
        return not node.kind().startswith("prim::") and (not earlier or earlier[0].scope == kernel.scope)

    def _convert(self) -> list[Op]:
        top: list[Op] = []
        open_calls: list[tuple[int, list[Op]]] = []
        next_scope = self._scopes.get(self._graph.param_node(), 0)
        for node in self._graph.nodes():
            kind, scope = node.kind(), next_scope
            next_scope = self._scopes.get(node, scope)
            if kind.startswith("prim::") and kind != _STAND_IN and kind not in _CALLS:
                continue
            # A Function's outputs are made last, so all that it ran has lower numbers.
            while open_calls and node.outputsSize() and node.outputsAt(0).unique() > open_calls[-1][0]:
                open_calls.pop()
            siblings = open_calls[-1][1] if open_calls else top
            if kind == _STAND_IN:
                # A scripted function runs with the tracer paused, just after its node is made.
                caller = siblings[-1] if siblings and node in self._paused_calls else None
                if caller and caller.name in _CALLS and caller.scope == scope and caller.children is not None:
                    siblings = caller.children
                siblings.append(_lift(self._kernels[node][0]))
                continue
            op = self._op(node, kind, scope)
            if kind == "prim::PythonOp" and node.outputsSize():
                op.children = []
                open_calls.append((node.outputsAt(0).unique(), op.children))
            siblings.append(op)
        return top

    def _op(self, node: Any, kind: str, scope: int) -> Op:
        inputs, outputs = tuple(map(self._value, node.inputs())), list(node.outputs())
        if kind == "prim::PythonOp":
            schema = Schema(f"{kind}.{node.pyname()}")
            outputs = [item for output in outputs for item in _unpacked(output) or [output]]
        else:
            # Finding a node's overload is slow, and follows from the types of its inputs.
            signature = (kind, *[(each.kind, type(each.literal)) for each in inputs])
            schema = self._schemas.get(signature) or self._schemas.setdefault(
                signature, _schema(kind, node.schema())
            )
        call = Call(schema, inputs, tuple(map(self._value, outputs)))
        return Op(call, scope, children=self._kernels.get(node, []))

    def _value(self, value: Any) -> Value:
        number = value.unique()
        known = self._values.get(number)
        if known is None:
            known = self._values[number] = self._new_value(value)
        return known

    def _new_value(self, value: Any) -> Value:
        node = value.node()
        kind = node.kind()
        if value.isCompleteTensor():
            tensor_type = value.type()
            dtype, shape = tensor_type.dtype(), tuple(tensor_type.sizes())
            described = Value(
                "tensor",
                shape,
                dtype_name(dtype),
                dtype.itemsize,
                tuple(tensor_type.strides()),
                name=value.debugName(),
            )
            return (
                _with_number(described, value.toIValue())
                if kind == "prim::Constant" and not shape
                else described
            )
        if kind == "prim::Constant":
            return describe(value.toIValue()) if node.hasAttributes() else NONE
        if kind in ("prim::ListConstruct", "prim::TupleConstruct"):
            return Value("list", items=tuple(map(self._value, node.inputs())))
        items = _unpacked(value)
        return Value("list", items=tuple(map(self._value, items))) if items else OPAQUE


def _unpacked(value: Any) -> list[Any]:
    """The items of a list or tuple that an op returned."""
    uses = value.uses()
    is_unpacked = uses and uses[0].user.kind() in ("prim::ListUnpack", "prim::TupleUnpack")
    return list(uses[0].user.outputs()) if is_unpacked else []


def _may_be_stashed(kernel: Op) -> bool:
    return kernel.name == "aten::_local_scalar_dense" and kernel.call.inputs[0].dtype_name != "bool"


def _release_constant(node: Any, tensor: Tensor) -> None:
    """The trace keeps the result of `torch.tensor(...)` as a constant, so it would never be freed."""
    for _ in range(_NODES_PER_LITERAL):
        is_tensor = node.kind() == "prim::Constant" and node.output().isCompleteTensor()
        if is_tensor and shares_memory(node.t("value"), tensor):
            node.t_("value", torch.empty(0))
        node = node.prev()


def _with_number(described: Value, constant: Any) -> Value:
    """The tracer wraps a Python number in a tensor, which `toIValue()` unwraps; a handle may want it."""
    is_number = isinstance(constant, (bool, int, float))
    return replace(described, literal=Value.constant(constant).literal) if is_number else described


@cache
def _schema(kind: str, text: str) -> Schema:
    arguments = schema_from(text).arguments if "::" in text else ()
    return Schema(_MAIN_NAMES.get(kind, kind), arguments)


_CONVOLUTION_FLAGS = tuple(map(Value.constant, (False, False, True, True)))


def _lift(kernel: Op) -> Op:
    """Under a dispatch mode the tracer never reaches `_convolution`, the op that it would record."""
    if kernel.name != "aten::convolution":
        return kernel
    schema = _schema("aten::_convolution", str(torch.ops.aten._convolution.default._schema))
    call = Call(schema, kernel.call.inputs + _CONVOLUTION_FLAGS, kernel.call.outputs)
    return Op(call, kernel.scope, children=[kernel])
