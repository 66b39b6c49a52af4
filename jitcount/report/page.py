"""The HTML pages. Users' text enters only through auto-escaping, or as JSON that is shown as text."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from jitcount.counting.pricing import uncalled
from jitcount.counting.settings import ANCESTOR_MODES
from jitcount.display import text
from jitcount.handles import CUSTOM, metric_named
from jitcount.hardware.crossbar import CrossbarConfig, price_crossbars
from jitcount.hardware.devices import Device
from jitcount.hardware.roofline import Roofline
from jitcount.memory.chunks import Chunk
from jitcount.memory.planner import ChunkPlan
from jitcount.memory.timeline import Timeline
from jitcount.report.difference import Diff, units

if TYPE_CHECKING:
    from jitcount.report.summary import Report

_DEFAULT_DEVICE = "h100-sxm"
_TIMELINE_POINTS = 900


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("jitcount.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        bytes=text.format_bytes,
        count=text.format_count,
        energy=text.format_energy,
        seconds=text.format_seconds,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _tree(report: Report) -> dict[str, Any]:
    graph = report._graph
    columns = [{"title": "parameters", "bytes": False}]
    columns += [
        {"title": metric_named(key).title, "bytes": metric_named(key).unit == text.BYTES}
        for key in report._metrics
    ]
    modes = {}
    for mode in ANCESTOR_MODES:
        missing = [counts.unsupported(mode) for counts in report._counts.values()]
        idle = uncalled(graph, report._queries.settings.copy(ancestor_mode=mode))
        modes[mode] = {
            "values": [graph.parameter_counts, *report._totals(mode).values()],
            "missing": [
                {},
                *(
                    {i: text.printable(", ".join(ops)) for i, ops in enumerate(each) if ops}
                    for each in missing
                ),
            ],
            "uncalled": [index for index, module in enumerate(graph.modules) if module.name in idle],
        }
    return {
        "names": [text.printable(module.name) for module in graph.modules],
        "types": [text.printable(module.type_name) for module in graph.modules],
        "parents": [module.parent for module in graph.modules],
        "runs": [list(report._runs(index)) for index in range(len(graph.modules))],
        "root": report._root,
        "columns": columns,
        "lead": 1 + report._metrics.index(report._lead),
        "modes": modes,
        "mode": report._mode,
    }


def _timeline(timeline: Timeline, chunked: Timeline | None) -> dict[str, Any]:
    points = timeline._highest_of_each_span(_TIMELINE_POINTS)
    return {
        "ops": points,
        "labels": [
            text.printable(f"{timeline.ops[i].name} in {timeline.ops[i].module or '(model)'}") for i in points
        ],
        "series": {
            key.replace("_", " "): [each[i] for i in points] for key, each in timeline._series().items()
        },
        "chunked": [chunked.during[i] for i in chunked._highest_of_each_span(_TIMELINE_POINTS)]
        if chunked and chunked.chunks
        else None,
        "peak": [timeline.peak_index, timeline.peak_bytes],
    }


def _roofline(roofline: Roofline) -> dict[str, Any]:
    modules = [(name, roofline.modules[name]) for name in roofline._leaves]
    return {
        "roof": roofline._roof,
        "bandwidth": roofline.device.bandwidth,
        "points": [
            [
                text.printable(name),
                each.intensity,
                each.flops / each.min_seconds,
                each.min_seconds,
                each.bound,
            ]
            for name, each in modules
        ],
    }


def report_page(
    report: Report, device: Device | str | None, chunks: Iterable[Chunk] | None, config: CrossbarConfig | None
) -> str:
    queries, graph, timeline = report._queries, report._graph, report._timeline
    chunked = roofline = crossbar = None
    if chunks is not None:
        chunked = Timeline(queries.detailed_graph("a chunk plan"), "eager", chunks, report._mode)
    if device is not None or (timeline is not None and report._lead != CUSTOM.name):
        roofline = Roofline(
            queries, device if isinstance(device, Device) else Device.preset(device or _DEFAULT_DEVICE)
        )
    if config is not None or (graph.run.activity and timeline is not None):
        crossbar = price_crossbars(queries, config or CrossbarConfig())
    figures = [("parameters", text.format_count(graph.parameter_counts[0]), False)]
    for metric, column in report._totals(report._mode).items():
        title = metric_named(metric).label or metric_named(metric).title
        incomplete = bool(queries.gaps(report._counts[metric], metric))
        figures.append((title, metric_named(metric).unit.short(column[0]), incomplete))
    if timeline is not None:
        figures.append(("peak memory", text.format_bytes(timeline.peak_bytes), bool(graph.run.gaps)))
    if crossbar is not None:
        figures.append(("crossbar energy", text.format_energy(crossbar.energy_pj), crossbar._unmapped))
    data = {
        "tree": _tree(report),
        "timeline": timeline and _timeline(timeline, chunked),
        "roofline": roofline and _roofline(roofline),
    }
    return (
        _templates()
        .get_template("report.html")
        .render(
            title=report._title(),
            conditions=report._conditions(),
            figures=figures,
            gaps=report._gaps(),
            remarks=report._remarks(),
            versions=graph.run.versions,
            table=report._table(),
            timeline=timeline,
            chunked=chunked,
            plan=chunks if isinstance(chunks, ChunkPlan) else None,
            roofline=roofline,
            device_chosen=device is not None,
            crossbar=crossbar,
            data=data,
        )
    )


def diff_page(result: Diff) -> str:
    table = result._table()
    figures = [
        (
            metric.replace("_", " "),
            *(units()[metric].short(total) for total in (each.before, each.after)),
            each,
        )
        for metric, each in result.items()
    ]
    header, *cells = table.cells(str, "")
    title = " to ".join(dict.fromkeys(name or "recorded code" for name in result._titles))
    return (
        _templates()
        .get_template("diff.html")
        .render(
            title=f"Diff: {title}",
            figures=figures,
            gaps=result._gaps(),
            remarks=result._remarks,
            header=header,
            rows=list(zip(table.rows, cells)),
        )
    )
