"""Modules that cannot be counted as they are: lazy ones, and wrappers for several devices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from jitcount.capture.base.describe import map_leaves
from jitcount.capture.base.patching import patched
from jitcount.capture.base.tree import ModuleTree

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def lazy_modules(root: nn.Module | Mapping[str, nn.Module]) -> list[nn.Module]:
    """The modules that will make their weights at their first call."""
    models = [root] if isinstance(root, nn.Module) else root.values()
    return [
        module
        for model in models
        for module in model.modules()
        if isinstance(module, LazyModuleMixin) and hasattr(module, "_initialize_hook")
    ]


@contextmanager
def parallel_wrappers_bypassed(tree: ModuleTree) -> Iterator[None]:
    """Each calls its module directly: threads cannot be observed, and other ranks may not take part."""
    with ExitStack() as stack:
        for module in tree.objects:
            if isinstance(module, _PARALLEL):
                stack.enter_context(patched(module, forward=partial(_call_wrapped, module)))
        yield


def _call_wrapped(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    first_parameter = next(wrapper.parameters(), None)
    if wrapper.device_ids and first_parameter is not None:  # the wrapper would have moved the inputs
        args, kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: tensor.to(first_parameter.device))
    return wrapper.module(*args, **kwargs)
