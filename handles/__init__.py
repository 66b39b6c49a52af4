"""The rules that price one kernel, and the metrics that they make up.

There are two tables of arithmetic. `contractions` holds the kernels that multiply and accumulate, from
which several metrics follow. `arithmetic` holds the FLOPs of all others. Rule files fill them, one file a
topic. `memory` needs no rule for most kernels, and keeps its own exceptions. Nothing here imports torch.
"""

from jitcount.display.text import Unit
from jitcount.errors import check_name
from jitcount.handles import activations, crossbar, flops, macs, memory, synops
from jitcount.handles.ignored import IGNORED_OPS
from jitcount.handles.registry import Handle, Metric

# isort: split
# The rule files; list a new one here. Importing one enters its rules in the tables. Python runs this file
# before it hands out any module of the package, so nobody sees a table half full.
from jitcount.handles import (  # noqa: F401
    accumulations,
    assumptions,
    attention,
    convolutions,
    distances,
    elementwise,
    embeddings,
    fourier,
    interpolation,
    linear_algebra,
    losses,
    neurons,
    norms,
    optimizers,
    pooling,
    precision,
    products,
    quantization,
    quantization_libraries,
    recurrent,
    reductions,
    scatters,
    sparse,
)

__all__ = ["IGNORED_OPS", "Handle"]

# To add a metric, list it here.
METRICS = {
    metric.name: metric
    for metric in (
        macs.MACS,
        flops.FLOPS,
        memory.MEMORY,
        memory.MEMORY_READ,
        memory.MEMORY_WRITE,
        activations.ACTIVATIONS,
        synops.SYNOPS,
        crossbar.CROSSBAR,
    )
}

# What a bare JitModelAnalysis counts: only the handles that its user sets.
CUSTOM = Metric("custom", "count", Unit("counted"), lambda schema: None)


def all_metrics() -> dict[str, Metric]:
    """METRICS, and CUSTOM."""
    return {**METRICS, CUSTOM.name: CUSTOM}


def metric_named(name: str) -> Metric:
    """One of all metrics. An unknown name gives an error with the nearest."""
    known = all_metrics()
    return known[check_name("metric", name, known)]


def default_metrics() -> list[str]:
    """Those that reports and diffs show unasked."""
    return [metric.name for metric in METRICS.values() if metric.is_default]
