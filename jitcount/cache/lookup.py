"""Looks a capture up in the cache before running the model."""

from __future__ import annotations

import sys

import torch

from jitcount.cache.fingerprint import CannotFingerprint, Fingerprint
from jitcount.cache.folder import CacheFolder
from jitcount.capture.base.describe import autocast_state
from jitcount.capture.base.patching import unobserved
from jitcount.capture.forward import ForwardPass, capture
from jitcount.graph import Graph
from jitcount.saved.files import PathLike
from jitcount.version import __version__


def capture_through_cache(forward: ForwardPass, folder: PathLike) -> Graph:
    """A run that read no value is kept under a key of shapes alone, and any other under one of values too."""
    cache = CacheFolder(folder)
    options = (forward.engine, forward.weightless, forward.activity is not None)
    subject = (_conditions(), options, forward.model, forward.args, forward.kwargs)  # with autocast still on
    try:
        with unobserved():
            fingerprint = Fingerprint(subject)
            graph = cache.get(fingerprint.key)
            if graph is None and cache.has_entries_by_value(fingerprint.key):  # hashing values is slow
                graph = cache.get(fingerprint.key_with_values)
    except CannotFingerprint as obstacle:
        return _uncached(capture(forward).graph, f"{obstacle} cannot be fingerprinted")
    if graph is not None:
        return graph

    captured = capture(forward)
    if not captured.repeatable:
        return _uncached(captured.graph, "it depends on random numbers")
    try:
        with unobserved():
            key = fingerprint.key_with_values if captured.read_values else fingerprint.key
    except CannotFingerprint as obstacle:
        return _uncached(captured.graph, f"{obstacle} cannot be fingerprinted")
    cache.put(key, captured.graph)
    return captured.graph


def _uncached(graph: Graph, reason: str) -> Graph:
    return graph.with_note(f"The result was not cached, because {reason}.")


def _conditions() -> list[object]:
    """All outside the model that steers which kernels run."""
    backends = torch.backends
    return [
        (__version__, str(torch.__version__), sys.version),
        autocast_state(),
        (torch.is_autocast_cache_enabled(), torch.is_inference_mode_enabled()),
        (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
        (torch.are_deterministic_algorithms_enabled(), backends.cpu.get_cpu_capability()),
        (backends.mkldnn.enabled, backends.cudnn.enabled, backends.quantized.engine),
        (backends.mha.get_fastpath_enabled(), backends.opt_einsum.enabled, backends.opt_einsum.strategy),
        [
            getattr(backends.cuda, f"{kind}_sdp_enabled")()
            for kind in ("flash", "mem_efficient", "math", "cudnn")
        ],
        torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        [
            list(getattr(torch.nn.modules.module, f"_global_forward_{kind}").values())
            for kind in ("hooks", "pre_hooks")
        ],
    ]
