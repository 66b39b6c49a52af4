"""Events and energy on compute-in-memory crossbars: SpikeSim's model, with event-driven counts."""

from __future__ import annotations

from collections import Counter
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from math import prod
from typing import Any

from jitcount.counting.pricing import UnsupportedOpError, add_up, counted_kernels
from jitcount.counting.queries import Queries
from jitcount.counting.settings import ANCESTOR_MODES
from jitcount.display.table import MODULE, Column, Row, Table, Tabular
from jitcount.display.text import format_energy
from jitcount.errors import BadTypeError, BadValueError, check_amount, check_integer, check_name, module_label
from jitcount.graph import Graph, Inputs, Op, Spikes
from jitcount.handles import macs
from jitcount.handles.contractions import CONTRACTIONS
from jitcount.handles.crossbar import DEFAULT_SIZE, Layer, map_layer

COMPONENTS = ("control", "array", "neuron")


@dataclass(frozen=True)
class CrossbarConfig:
    """The hardware. Energies are in picojoules; the defaults are SpikeSim's, for 65 nm."""

    size: int = DEFAULT_SIZE
    device: str = "rram"  # or "sram"
    mode: str = "event"  # or "dense"
    _: KW_ONLY
    pes_per_tile: int = 8
    htree_pj: float = 157.12
    mem_fetch_pj: float = 4.64
    tile_buffer_pj: float = 397.0
    temp_buffer_pj: float = 0.2
    sub_pj: float = 1.15e-6
    adc_pj: float = 2.03084
    mux_pj: float = 0.094245
    neuron_pj: float = 5.096
    rram_array_pj: float = 1.76423
    sram_array_pj: float = 671.089

    def __post_init__(self) -> None:
        check_name("crossbar device", self.device, ("rram", "sram"))
        check_name("crossbar mode", self.mode, ("event", "dense"))
        for name in (each.name for each in fields(self)):
            if name.endswith("_pj"):
                object.__setattr__(self, name, check_amount(name, getattr(self, name)))
            elif name in ("size", "pes_per_tile"):
                object.__setattr__(self, name, check_integer(name, getattr(self, name)))

    @property
    def _array_pj(self) -> float:
        return self.rram_array_pj if self.device == "rram" else self.sram_array_pj

    @property
    def _control_pj(self) -> float:
        eighths = self.size / 8
        fixed = self.htree_pj + self.mem_fetch_pj + self.tile_buffer_pj
        return (
            fixed
            + eighths * (16 * self.sub_pj + self.temp_buffer_pj)
            + eighths**2 * (self.adc_pj + self.mux_pj)
        )


@dataclass(frozen=True)
class Stage:
    """One weight layer over all its calls. Shapes are those of its first call; tiles are one group's."""

    module: str
    in_channels: int
    out_channels: int
    groups: int
    kernel_size: tuple[int, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    input_tiles: int
    output_tiles: int
    pe_count: int
    utilisation: float  # the share of its crossbars' cells that hold a weight
    # The fields from here on add up over calls.
    total_calls: int
    event_driven_calls: int
    dense_pe_cycle_count: int
    dense_patch_tile_count: int
    active_patch_tile_count: int
    dense_row_count_by_tile: list[int]
    active_row_count_by_tile: list[int]
    dense_output_tile_site_count: int
    active_output_tile_site_count: int
    spike_count: int
    spiking_input_count: int  # elements of the inputs that were spiking
    dense_energy_pj: float
    energy_by_component: dict[str, float]

    @property
    def dense_fallback_calls(self) -> int:
        return self.total_calls - self.event_driven_calls

    @property
    def dense_row_count(self) -> int:
        return sum(self.dense_row_count_by_tile)

    @property
    def active_row_count(self) -> int:
        return sum(self.active_row_count_by_tile)

    @property
    def firing_rate(self) -> float | None:
        """The share of ones in its spiking inputs, or None if it was seen to have none."""
        return self.spike_count / self.spiking_input_count if self.spiking_input_count else None

    @property
    def energy_pj(self) -> float:
        return sum(self.energy_by_component.values())

    def __add__(self, other: Stage) -> Stage:
        geometry = ("in_channels", "out_channels", "groups", "kernel_size")
        if any(getattr(self, name) != getattr(other, name) for name in geometry):
            raise BadValueError(
                f"the stages of {module_label(self.module)} are different layers, and do not add"
            )
        names = [each.name for each in fields(self)]
        summed = names[names.index("total_calls") :]
        return replace(self, **{name: add(getattr(self, name), getattr(other, name)) for name in summed})


def add(first: Any, second: Any) -> Any:
    """Adds numbers, lists item by item, and dicts key by key."""
    if isinstance(first, dict):
        shared = {key: add(first[key], second[key]) for key in first.keys() & second.keys()}
        return {**first, **second, **shared}
    return list(map(add, first, second)) if isinstance(first, list) else first + second


def _price_call(module: str, layer: Layer, spikes: Spikes | None, config: CrossbarConfig) -> Stage:
    size, groups, sites, width = config.size, layer.groups, layer.sites, layer.in_channels
    rows, columns, taps = layer.input_tiles(size), layer.output_tiles(size), prod(layer.kernel_size)
    spans = [
        (group * width + start, min(size, width - start))
        for group in range(groups)
        for start in range(0, width, size)
    ]
    dense_rows = [sites * channels * taps for _, channels in spans]
    active_rows, patches, busy_sites = dense_rows, groups * rows * sites, groups * sites
    event_driven = spikes is not None and config.mode == "event" and width > 0
    if spikes is not None and event_driven:
        active_rows = [sum(spikes.rows[start : start + channels]) for start, channels in spans]
        patches, busy_sites = spikes.patches[min(size, width) - 1], spikes.patches[-1]
    array_rows = sum(count * size / channels for count, (_, channels) in zip(active_rows, spans))
    cycle_pj = config._control_pj + config.neuron_pj + size / 8 * taps * config._array_pj
    return Stage(
        module=module,
        in_channels=groups * width,
        out_channels=groups * layer.out_channels,
        groups=groups,
        kernel_size=layer.kernel_size,
        input_shape=layer.input_shape,
        output_shape=layer.output_shape,
        input_tiles=rows,
        output_tiles=columns,
        pe_count=groups * rows * columns,
        utilisation=width * layer.out_channels / max(rows * columns * size**2, 1),
        total_calls=1,
        event_driven_calls=int(event_driven),
        dense_pe_cycle_count=layer.pe_cycles(size),
        dense_patch_tile_count=groups * rows * sites,
        active_patch_tile_count=patches,
        dense_row_count_by_tile=dense_rows,
        active_row_count_by_tile=list(active_rows),
        dense_output_tile_site_count=groups * columns * sites,
        active_output_tile_site_count=columns * busy_sites,
        spike_count=spikes.count if spikes else 0,
        spiking_input_count=spikes.elements if spikes else 0,
        dense_energy_pj=layer.pe_cycles(size) * cycle_pj,
        energy_by_component={
            "control": columns * patches * config._control_pj,
            "array": columns * array_rows * config._array_pj / 8,
            "neuron": rows * columns * busy_sites * config.neuron_pj,
        },
    )


@dataclass(frozen=True, repr=False)
class CrossbarResult(Tabular):
    """Results for one configuration add with `+`."""

    config: CrossbarConfig
    stages: dict[str, Stage]
    warnings: list[str]
    _unmapped: bool
    _ancestor_mode: str
    _by_module: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def model(self) -> str:
        kind = "event-driven" if self.config.mode == "event" else "dense"
        return f"SpikeSim crossbar model (65 nm), {kind}"

    @property
    def energy_pj(self) -> float:
        return sum(self.energy_by_stage.values())

    @property
    def dense_energy_pj(self) -> float:
        return sum(stage.dense_energy_pj for stage in self.stages.values())

    @property
    def energy_by_stage(self) -> dict[str, float]:
        return {name: stage.energy_pj for name, stage in self.stages.items()}

    @property
    def energy_by_component(self) -> dict[str, float]:
        return {
            key: sum(stage.energy_by_component[key] for stage in self.stages.values()) for key in COMPONENTS
        }

    @property
    def pe_count(self) -> int:
        return sum(stage.pe_count for stage in self.stages.values())

    @property
    def tile_count(self) -> int:
        return -(-self.pe_count // self.config.pes_per_tile)

    def by_module(self, ancestor_mode: str | None = None) -> dict[str, float]:
        """Energy in picojoules up the module tree, by default in the analysis's ancestor mode."""
        return dict(
            self._by_module[check_name("ancestor mode", ancestor_mode or self._ancestor_mode, ANCESTOR_MODES)]
        )

    def plot(self, ax: Any = None) -> Any:
        from jitcount.display.plots import plot_crossbar

        return plot_crossbar(self, ax)

    def __add__(self, other: CrossbarResult) -> CrossbarResult:
        if not isinstance(other, CrossbarResult):
            return NotImplemented
        if other.config != self.config:
            raise BadValueError("crossbar results for different configurations do not add")
        return replace(
            self,
            stages=add(self.stages, other.stages),
            warnings=list(dict.fromkeys(self.warnings + other.warnings)),
            _unmapped=self._unmapped or other._unmapped,
            _by_module=add(self._by_module, other._by_module),
        )

    def __radd__(self, other: Any) -> CrossbarResult:
        return self if other == 0 else NotImplemented

    def _table(self, for_export: bool = False) -> Table:
        config = self.config
        columns = [
            MODULE._replace(key="stage", title="stage"),
            Column("layer", "layer"),
            Column("pe_count", "PEs", "integer"),
            Column("utilisation", "used", "share"),
            Column("firing_rate", "firing", "share"),
            Column("total_calls", "calls", "integer"),
            Column("event_driven_calls", "by event", "integer"),
            Column("dense_pe_cycle_count", "PE cycles", "count"),
            Column("dense_energy_pj", "dense energy", "energy"),
            Column("energy_pj", f"{'event' if config.mode == 'event' else 'priced'} energy", "energy"),
        ]
        if for_export:
            counts = ("patch_tile_count", "row_count", "output_tile_site_count")
            columns += [
                Column(f"{kind}_{each}", "", "count") for each in counts for kind in ("dense", "active")
            ]
        rows = []
        for name, stage in self.stages.items():
            layer = f"{stage.in_channels} to {stage.out_channels}, {'×'.join(map(str, stage.kernel_size))}"
            layer += f", {stage.groups} groups" * (stage.groups > 1)
            values = {column.key: getattr(stage, column.key) for column in columns[2:]}
            rows.append(
                Row({"stage": name, "layer": layer, **values}, shown={} if name else {"stage": "(model)"})
            )
        mark = "*" * self._unmapped
        parts = ", ".join(
            f"{key} {format_energy(energy)}" for key, energy in self.energy_by_component.items()
        )
        heading = [
            f"{self.model}: {config.size}×{config.size} {config.device.upper()}, "
            f"{self.pe_count} PEs in {self.tile_count} tiles",
            f"Energy {format_energy(self.energy_pj)}{mark} ({parts}); "
            f"dense {format_energy(self.dense_energy_pj)}{mark}",
        ]
        incomplete = ["* Incomplete: some work is not mapped to crossbars."] * self._unmapped
        return Table(columns, rows, heading, incomplete + self.warnings)


def _layer_of(op: Op) -> Layer | str | None:
    """The layer that a kernel runs, why it is not mapped, or None if it contracts nothing."""
    schema = op.call.schema
    if not CONTRACTIONS.get(schema):
        return None if macs.find(schema) else f"the unsupported op {op.name}"
    return (
        map_layer(Inputs(op.call, op.synapse), op.call.outputs) if op.phase == "forward" else "backward work"
    )


def price_crossbars(queries: Queries, config: CrossbarConfig) -> CrossbarResult:
    if not isinstance(config, CrossbarConfig):
        raise BadTypeError(f"crossbar() takes a CrossbarConfig, not {type(config).__name__}")
    # Dense prices need no values, but firing rates do, and a sweep should run the model only once.
    source = queries.source
    activity = config.mode == "event" or (source.captured is None and source.can_capture_activity())
    graph = queries.detailed_graph("the crossbar model", activity)
    stages: dict[str, Stage] = {}
    names: dict[Any, str] = {}
    layers_in: Counter[str] = Counter()
    energies, unmapped, doubts = [], dict.fromkeys(graph.run.gaps), dict[str, None]()
    for op in counted_kernels(graph, queries.settings):
        layer, module = _layer_of(op), graph.module_of(op)
        if isinstance(layer, str):
            unmapped[f"Not mapped to crossbars: {layer} in {module_label(module.name)}."] = None
        if not isinstance(layer, Layer):
            continue
        synapse = op.synapse
        key = (module.name, synapse and synapse.identity, layer[:4])
        if key not in names:
            layers_in[module.name] += 1
            names[key] = module.name + (f"#{layers_in[module.name]}" if layers_in[module.name] > 1 else "")
        name = names[key]
        call = _price_call(
            module.name, layer, synapse.activity.spikes if synapse and synapse.activity else None, config
        )
        earlier = stages.get(name)
        stages[name] = call if earlier is None else earlier + call
        energies.append((op.scope, {"": call.energy_pj}))
        if module.training:
            doubts[f"Stage {name!r} is in training mode, and the model is one of inference; call eval()."] = (
                None
            )
        if earlier and (earlier.input_shape, earlier.output_shape) != (call.input_shape, call.output_shape):
            doubts[f"Stage {name!r} was called with changing shapes; its counts add up over the calls."] = (
                None
            )
    problems = [*unmapped, *doubts]
    if problems and queries.settings.strict:
        raise UnsupportedOpError(f"strict: {problems[0]}")
    by_module = {mode: _up_the_tree(graph, energies, mode) for mode in ANCESTOR_MODES}
    warnings = problems + (graph.run.activity_caveats() if graph.run.activity else [])
    return CrossbarResult(config, stages, warnings, bool(unmapped), queries.settings.ancestor_mode, by_module)


def _up_the_tree(graph: Graph, energies: list[Any], mode: str) -> dict[str, float]:
    return {
        module.name: each.get("", 0.0) for module, each in zip(graph.modules, add_up(graph, energies, mode))
    }
