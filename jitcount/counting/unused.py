"""Which of the modules that were never called are worth a warning.

Most are not. Fused attention absorbs its dropout, a spiking neuron applies its surrogate function only in
training, and such modules have no weights. Some layers of torch's use their children's weights directly.
"""

from __future__ import annotations

from jitcount.counting.counts import uncalled
from jitcount.graph import Graph, Module

# By the class of a module: the children whose work it does itself, when it is called.
_ABSORBED = {
    "torch.nn.modules.activation.MultiheadAttention": ("out_proj",),
    "torch.nn.modules.transformer.TransformerEncoderLayer": (
        "self_attn",
        "linear1",
        "linear2",
        "norm1",
        "norm2",
    ),
    "torchvision.models.swin_transformer.ShiftedWindowAttention": ("qkv", "proj"),
}
# By the start of a class's name: modules that shape a weight or a gradient, and are no layers.
_NO_LAYERS = (
    "torch.nn.utils.parametrize.ParametrizationList",
    "spikingjelly.activation_based.surrogate.",
    "spikingjelly.clock_driven.surrogate.",
)


def unused_layers(graph: Graph, mode: str) -> list[str]:
    """The names of the uncalled modules that hold weights, and whose work no other is known to do."""
    idle = uncalled(graph, mode)
    if not idle:
        return []
    called = {scope.module for scope in graph.scopes}
    in_use = {parameter for module in called for parameter in graph.modules[module].parameters}
    excused: set[int] = set()
    names = []
    for index, module in enumerate(graph.modules):  # parents come first
        if module.parent in excused or _is_no_layer(module) or _is_absorbed(graph, module, called):
            excused.add(index)
        elif module.name in idle and _has_idle_weights(graph, module, in_use):
            names.append(module.name)
    return sorted(names)


def _is_no_layer(module: Module) -> bool:
    return any(kind.startswith(_NO_LAYERS) for kind in module.classes)


def _is_absorbed(graph: Graph, module: Module, called: set[int]) -> bool:
    if module.parent not in called:
        return False
    own_name = module.name.rpartition(".")[2]
    return any(own_name in _ABSORBED.get(kind, ()) for kind in graph.modules[module.parent].classes)


def _has_idle_weights(graph: Graph, module: Module, in_use: set[int]) -> bool:
    """Its own, or those in children that are never called anyway, such as a list of parameters.

    Weights that are tied to those of a called module are not idle.
    """
    holders = [
        module,
        *(graph.modules[child] for child in module.children if not graph.modules[child].watched),
    ]
    is_parametrized = any(holder.name.endswith(".parametrizations") for holder in holders)
    return is_parametrized or not all(in_use.issuperset(holder.parameters) for holder in holders)
