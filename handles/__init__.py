"""The rules that price one kernel, and the metrics that they make up."""

from jitcount.display.text import Unit
from jitcount.errors import check_name
from jitcount.handles import activations, attention, crossbar, flops, macs, memory, synops  # noqa: F401
from jitcount.handles.ignored import IGNORED_OPS
from jitcount.handles.registry import Handle, Metric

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
