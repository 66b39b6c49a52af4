"""Events and energy on compute-in-memory crossbars: SpikeSim's model, with event-driven counts.

docs/spiking.md has the formulas.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import KW_ONLY, dataclass, fields, replace
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from jitcount.counting.counts import add
from jitcount.counting.pricing import Entry
from jitcount.counting.queries import Queries
from jitcount.counting.settings import ANCESTOR_MODES
from jitcount.counting.work import contractions_in
from jitcount.display import plots
from jitcount.display.table import Column, Row, Table
from jitcount.display.text import format_energy, module_name
from jitcount.errors import BadTypeError, BadValueError, check_amount, check_integer, check_name, module_label
from jitcount.gaps import marked
from jitcount.graph import Inputs, Op, Spikes
from jitcount.handles.crossbar import DEFAULT_SIZE, Layer, map_layer
from jitcount.hardware.energy import Energy, Ledger

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COMPONENTS = ("control", "array", "neuron")
_COLUMNS_PER_ADC = 8  # SpikeSim multiplexes this many columns into one converter


@dataclass(frozen=True)
class CrossbarConfig:
    """The hardware. Energies are in picojoules; the defaults are SpikeSim's, for 65 nm.

    >>> config = CrossbarConfig(128, "sram", adc_pj=1.5)
    >>> config.size, config.mode
    (128, 'event')
    """

    size: int = DEFAULT_SIZE  # rows and columns of one crossbar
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
        for name in ("size", "pes_per_tile"):
            object.__setattr__(self, name, check_integer(name, getattr(self, name)))
        for name in (field.name for field in fields(self) if field.name.endswith("_pj")):
            object.__setattr__(self, name, check_amount(name, getattr(self, name)))

    @property
    def _array_pj(self) -> float:
        return self.rram_array_pj if self.device == "rram" else self.sram_array_pj

    @property
    def _control_pj(self) -> float:
        """What one PE cycle costs outside the array and the neurons."""
        converters = self.size / _COLUMNS_PER_ADC
        fixed = self.htree_pj + self.mem_fetch_pj + self.tile_buffer_pj
        subtracting = converters * (16 * self.sub_pj + self.temp_buffer_pj)
        converting = converters**2 * (self.adc_pj + self.mux_pj)
        return fixed + subtracting + converting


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
        """The calls that were priced as dense."""
        return self.total_calls - self.event_driven_calls

    @property
    def dense_row_count(self) -> int:
        """Rows driven if every input were a spike, over all tiles."""
        return sum(self.dense_row_count_by_tile)

    @property
    def active_row_count(self) -> int:
        """Rows that were driven, over all tiles."""
        return sum(self.active_row_count_by_tile)

    @property
    def firing_rate(self) -> float | None:
        """The share of ones in its spiking inputs, or None if it was seen to have none."""
        return self.spike_count / self.spiking_input_count if self.spiking_input_count else None

    @property
    def energy_pj(self) -> float:
        """In the configured mode."""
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


@dataclass(frozen=True, repr=False)
class CrossbarResult(Energy):
    """The stages of a run on one kind of crossbar. Results for one configuration add with `+`."""

    TERMS = ("config",)
    UNLIKE = "crossbar results for different configurations"

    config: CrossbarConfig
    stages: dict[str, Stage]

    @property
    def model(self) -> str:
        """The name of the energy model, for a paper's caption."""
        kind = "event-driven" if self.config.mode == "event" else "dense"
        return f"SpikeSim crossbar model (65 nm), {kind}"

    @property
    def energy_pj(self) -> float:
        """The total, in the configured mode."""
        return sum(self.energy_by_stage.values())

    @property
    def dense_energy_pj(self) -> float:
        """The total if every input were a spike."""
        return sum(stage.dense_energy_pj for stage in self.stages.values())

    @property
    def energy_by_stage(self) -> dict[str, float]:
        """In picojoules, by the stage's name."""
        return {name: stage.energy_pj for name, stage in self.stages.items()}

    @property
    def energy_by_component(self) -> dict[str, float]:
        """In picojoules, for "control", "array" and "neuron"."""
        stages = self.stages.values()
        return {key: sum(stage.energy_by_component[key] for stage in stages) for key in COMPONENTS}

    @property
    def pe_count(self) -> int:
        """The processing elements that hold all stages."""
        return sum(stage.pe_count for stage in self.stages.values())

    @property
    def tile_count(self) -> int:
        """The tiles of the chip that hold those."""
        return -(-self.pe_count // self.config.pes_per_tile)

    def by_module(self, ancestor_mode: str | None = None) -> dict[str, float]:
        """Energy in picojoules up the module tree, by default in the analysis's ancestor mode."""
        mode = self.account.ancestor_mode
        if ancestor_mode is not None:
            mode = check_name("ancestor mode", ancestor_mode, ANCESTOR_MODES)
        return {name: amounts.get("energy_pj", 0.0) for name, amounts in self.account.amounts[mode].items()}

    def figures(self) -> dict[str, float]:
        """The total in the configured mode, and dense."""
        return {"crossbar_energy_pj": self.energy_pj, "crossbar_dense_energy_pj": self.dense_energy_pj}

    def plot(self, ax: Axes | None = None) -> Axes:
        """A bar for each stage, against its dense energy."""
        stages = self.stages.values()
        ax = plots.axes_for(self.model, self.gaps, ax, height=max(2.5, 1.2 + 0.3 * len(stages)))
        positions = range(len(stages))
        ax.barh(positions, [stage.dense_energy_pj / 1e3 for stage in stages], color="0.8", label="dense")
        ax.barh(positions, [stage.energy_pj / 1e3 for stage in stages], height=0.5, label=self.config.mode)
        labels = []
        for name, stage in self.stages.items():
            label = plots.plain(module_name(name))
            if stage.firing_rate is not None:
                label += f" ({stage.firing_rate:.1%} firing)"
            labels.append(label)
        ax.set_yticks(positions, labels)
        ax.invert_yaxis()
        ax.set_xlabel("energy (nJ)")
        ax.legend()
        return ax

    def as_table(self, for_export: bool = False) -> Table:
        """A row for each stage. An export has the counts of events too."""
        numbers = [
            Column("pe_count", "PEs", "integer"),
            Column("utilisation", "used", "share"),
            Column("firing_rate", "firing", "share"),
            Column("total_calls", "calls", "integer"),
            Column("event_driven_calls", "by event", "integer"),
            Column("dense_pe_cycle_count", "PE cycles", "count"),
            Column("dense_energy_pj", "dense energy", "energy"),
            Column("energy_pj", "event energy" if self.config.mode == "event" else "priced energy", "energy"),
        ]
        if for_export:
            for count in ("patch_tile_count", "row_count", "output_tile_site_count"):
                numbers += [Column(f"dense_{count}", "", "count"), Column(f"active_{count}", "", "count")]
        run_gaps = [gap for gap in self.gaps if gap.kind == "run"]
        rows = []
        for name, stage in self.stages.items():
            values = {"stage": name, "layer": _describe_layer(stage)}
            values |= {column.key: getattr(stage, column.key) for column in numbers}
            rows.append(Row(values, gaps={"dense_energy_pj": run_gaps, "energy_pj": run_gaps}))
        columns = [Column("stage", "stage", "module"), Column("layer", "layer"), *numbers]
        return Table(columns, rows, self._heading(), self.account.remarks, self.gaps)

    def _heading(self) -> list[str]:
        size, device = self.config.size, self.config.device.upper()
        parts = ", ".join(
            f"{key} {format_energy(energy)}" for key, energy in self.energy_by_component.items()
        )
        energy = marked(format_energy(self.energy_pj), self.gaps)
        dense = marked(format_energy(self.dense_energy_pj), self.gaps)
        return [
            f"{self.model}: {size}×{size} {device}, {self.pe_count} PEs in {self.tile_count} tiles",
            f"Energy {energy} ({parts}); dense {dense}",
        ]


def _describe_layer(stage: Stage) -> str:
    kernel = "×".join(map(str, stage.kernel_size))
    description = f"{stage.in_channels} to {stage.out_channels}, {kernel}"
    if stage.groups > 1:
        description += f", {stage.groups} groups"
    return description


def price_crossbars(queries: Queries, config: CrossbarConfig) -> CrossbarResult:
    """Applies the model to the layers that the `crossbar` metric counts."""
    check_config(config)
    # Dense prices need no values, but firing rates do, and a sweep should run the model only once.
    is_first_run = queries.source.captured is None and queries.source.can_capture_activity()
    activity = config.mode == "event" or is_first_run
    ledger = Ledger(queries, "the crossbar model", metrics=("crossbar", "macs"), activity=activity)
    chip = _Chip(ledger, config)
    for work in ledger.work:
        if not work.is_waived("macs"):
            for entry in work.entries["crossbar"]:
                chip.place(entry)
    return CrossbarResult(ledger.close(), config, chip.stages)


def check_config(config: object) -> None:
    """Raises unless it is a `CrossbarConfig`."""
    if not isinstance(config, CrossbarConfig):
        raise BadTypeError(f"crossbar takes a CrossbarConfig, not {type(config).__name__}")


class _Chip:
    """Gives each weight layer a stage, and adds its calls up there."""

    def __init__(self, ledger: Ledger, config: CrossbarConfig) -> None:
        self.stages: dict[str, Stage] = {}
        self._ledger = ledger
        self._config = config
        self._names: dict[object, str] = {}
        self._layers_in: Counter[str] = Counter()

    def place(self, entry: Entry) -> None:
        if not entry.counts and not entry.unsupported and (entry.by_handle or entry.op.synapse is None):
            return  # it contracts nothing, or its handle says so
        kernels = contractions_in(entry)
        if not kernels:
            # A handle's count of cycles does not say what layer it is, and so what a cycle costs.
            what = "the op" if entry.by_handle else "the unsupported op"
            self._ledger.leave_out(entry.op, "unmapped", f"{what} {entry.op.name}")
        for kernel in kernels:
            layer = map_layer(Inputs(kernel.call, kernel.synapse), kernel.call.outputs)
            if kernel.phase != "forward":
                self._ledger.leave_out(kernel, "unmapped", "backward work")
            elif isinstance(layer, str):
                self._ledger.leave_out(kernel, "unmapped", layer)
            else:
                self._add_call(kernel, layer)

    def _add_call(self, kernel: Op, layer: Layer) -> None:
        module, synapse = self._ledger.graph.module_of(kernel), kernel.synapse
        assert synapse is not None
        name = self._stage_name(module.name, synapse.identity, layer)
        call = _price_call(
            module.name, layer, synapse.activity.spikes if synapse.activity else None, self._config
        )
        self._ledger.charge(kernel, {"energy_pj": call.energy_pj})
        if module.training:
            self._ledger.doubt(
                f"Stage {name!r} is in training mode, and the model is one of inference; call eval()."
            )
        earlier = self.stages.get(name)
        if earlier is None:
            self.stages[name] = call
            return
        self.stages[name] = earlier + call
        if (earlier.input_shape, earlier.output_shape) != (call.input_shape, call.output_shape):
            self._ledger.doubt(
                f"Stage {name!r} was called with changing shapes; its counts add up over the calls."
            )

    def _stage_name(self, module: str, weight: tuple[int, int] | None, layer: Layer) -> str:
        """A module's first layer has its name, and its second is `module#2`."""
        key = (module, weight, layer.groups, layer.in_channels, layer.out_channels, layer.kernel_size)
        if key not in self._names:
            self._layers_in[module] += 1
            number = self._layers_in[module]
            self._names[key] = module if number == 1 else f"{module}#{number}"
        return self._names[key]


class _Events(NamedTuple):
    """What one call drives, over all groups."""

    rows_by_tile: list[int]
    patches: int  # pairs of a site and an input tile
    sites: int


def _input_tiles(layer: Layer, size: int) -> list[range]:
    """The input channels of each tile, group by group."""
    tiles = []
    for group in range(layer.groups):
        channels = range(group * layer.in_channels, (group + 1) * layer.in_channels)
        tiles += [channels[start : start + size] for start in range(0, layer.in_channels, size)]
    return tiles


def _price_call(module: str, layer: Layer, spikes: Spikes | None, config: CrossbarConfig) -> Stage:
    size, taps = config.size, prod(layer.kernel_size)
    input_tiles, output_tiles = layer.input_tiles(size), layer.output_tiles(size)
    tiles = _input_tiles(layer, size)

    dense = _Events(
        rows_by_tile=[layer.sites * len(tile) * taps for tile in tiles],
        patches=len(tiles) * layer.sites,
        sites=layer.groups * layer.sites,
    )
    active = dense
    if spikes is not None and config.mode == "event" and layer.in_channels:
        active = _Events(
            rows_by_tile=[sum(spikes.rows[tile.start : tile.stop]) for tile in tiles],
            patches=spikes.patches[min(size, layer.in_channels) - 1],
            sites=spikes.patches[-1],  # with all channels in one tile, a patch is a site
        )

    # A tile that is partly filled costs as much as a full one, so its rows weigh more.
    array_rows = sum(rows * size / len(tile) for rows, tile in zip(active.rows_by_tile, tiles))
    dense_cycle_pj = config._control_pj + config.neuron_pj + size / _COLUMNS_PER_ADC * taps * config._array_pj
    cells = input_tiles * output_tiles * size**2
    return Stage(
        module=module,
        in_channels=layer.groups * layer.in_channels,
        out_channels=layer.groups * layer.out_channels,
        groups=layer.groups,
        kernel_size=layer.kernel_size,
        input_shape=layer.input_shape,
        output_shape=layer.output_shape,
        input_tiles=input_tiles,
        output_tiles=output_tiles,
        pe_count=layer.groups * input_tiles * output_tiles,
        utilisation=layer.in_channels * layer.out_channels / max(cells, 1),
        total_calls=1,
        event_driven_calls=0 if active is dense else 1,
        dense_pe_cycle_count=layer.pe_cycles(size),
        dense_patch_tile_count=dense.patches,
        active_patch_tile_count=active.patches,
        dense_row_count_by_tile=dense.rows_by_tile,
        active_row_count_by_tile=list(active.rows_by_tile),
        dense_output_tile_site_count=output_tiles * dense.sites,
        active_output_tile_site_count=output_tiles * active.sites,
        spike_count=spikes.count if spikes else 0,
        spiking_input_count=spikes.elements if spikes else 0,
        dense_energy_pj=layer.pe_cycles(size) * dense_cycle_pj,
        energy_by_component={
            "control": output_tiles * active.patches * config._control_pj,
            "array": output_tiles * array_rows * config._array_pj / _COLUMNS_PER_ADC,
            "neuron": input_tiles * output_tiles * active.sites * config.neuron_pj,
        },
    )
