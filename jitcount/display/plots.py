"""Matplotlib figures of results. Each function returns the axes that it drew on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitcount.display.text import format_bytes, printable
from jitcount.errors import JitcountError

if TYPE_CHECKING:
    from jitcount.hardware.crossbar import CrossbarResult
    from jitcount.hardware.roofline import Roofline
    from jitcount.memory.timeline import Timeline

_MIB = 1024**2


def _axes(ax: Any, height: float = 4.0) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise JitcountError("plots need matplotlib; install it, or jitcount's `plot` extra") from error
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def _plain(text: str) -> str:
    """Matplotlib reads text between dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")


def plot_timeline(timeline: Timeline, ax: Any) -> Any:
    ax, series = _axes(ax), timeline._series()
    if series:
        layers = [[nbytes / _MIB for nbytes in each] for each in series.values()]
        labels = [name.replace("_", " ") for name in series]
        ax.stackplot(range(len(timeline.during)), layers, labels=labels, step="mid")
        ax.plot(
            timeline.peak_index,
            timeline.peak_bytes / _MIB,
            "kv",
            label=f"peak, {format_bytes(timeline.peak_bytes)}",
        )
        ax.legend()
    ax.set(xlabel="op", ylabel="live memory (MiB)", title=f"Memory timeline ({timeline.lifetime})")
    return ax


def plot_roofline(roofline: Roofline, ax: Any) -> Any:
    ax, device = _axes(ax), roofline.device
    modules = [roofline.modules[name] for name in roofline._leaves]
    ridge = roofline._roof / device.bandwidth
    intensities = [ridge, *(each.intensity for each in modules)]
    edges = [min(intensities) / 2, ridge, max(intensities) * 2]
    ax.loglog(edges, [min(roofline._roof, x * device.bandwidth) for x in edges], "k-", label="roof")
    for bound in ("memory", "compute"):
        points = [(each.intensity, each.flops / each.min_seconds) for each in modules if each.bound == bound]
        if points:
            ax.scatter(*zip(*points), alpha=0.6, label=f"{bound}-bound modules")
    incomplete = " (incomplete)" * bool(roofline._gaps)
    ax.set(
        xlabel="FLOPs a byte",
        ylabel="FLOP/s, at most",
        title=_plain(f"Roofline on {device.name}{incomplete}"),
    )
    ax.legend()
    return ax


def plot_crossbar(result: CrossbarResult, ax: Any) -> Any:
    stages = result.stages
    ax, rows = _axes(ax, max(2.5, 1.2 + 0.3 * len(stages))), range(len(stages))
    ax.barh(rows, [stage.dense_energy_pj / 1e3 for stage in stages.values()], color="0.8", label="dense")
    ax.barh(rows, [stage.energy_pj / 1e3 for stage in stages.values()], height=0.5, label=result.config.mode)
    rates = (
        "" if stage.firing_rate is None else f" ({stage.firing_rate:.1%} firing)" for stage in stages.values()
    )
    ax.set_yticks(rows, [_plain(name or "(model)") + rate for name, rate in zip(stages, rates)])
    ax.invert_yaxis()
    ax.set(xlabel="energy (nJ)", title=result.model + " (incomplete)" * result._unmapped)
    ax.legend()
    return ax
