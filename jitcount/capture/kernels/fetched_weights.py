"""Parameters that are not there until the model runs: forward makes them, or a hook fetches them."""

from __future__ import annotations

import torch
from msgspec.structs import replace
from torch import Tensor

from jitcount.capture.base.tree import ModuleTree
from jitcount.capture.kernels.protocols import Kernel
from jitcount.capture.kernels.scopes import Scopes
from jitcount.graph import Call, Op

_META = torch.device("meta")


class FetchedWeights:
    """A listener that has the tree look again at a module which uses a parameter that it does not know."""

    def __init__(self, tree: ModuleTree, scopes: Scopes) -> None:
        self._tree = tree
        self._scopes = scopes

    def on_kernel(self, op: Op, kernel: Kernel) -> None:
        """A hook may take the weight away again before the module's call ends."""
        for tensor in kernel.tensors:
            if type(tensor) is not Tensor and id(tensor) not in self._tree.settled:
                self._tree.look_again(self._scopes.table[self._scopes.current].module)
                break
        if kernel.kwargs and kernel.kwargs.get("device") == _META and _puts_weight_away(op, kernel):
            op.call = Call(replace(op.call.schema, name="aten::empty_like"), op.call.inputs, op.call.outputs)
            op.writes[0].nbytes = 0


def _puts_weight_away(op: Op, kernel: Kernel) -> bool:
    """An offloading hook leaves a meta tensor in its place. That copies nothing, and holds no memory."""
    return op.name == "aten::_to_copy" and op.reads[0].role == "parameter" and not kernel.tensors[0].is_meta
