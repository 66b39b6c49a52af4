"""The energy estimate of spiking-network papers: accumulates for spikes, MACs for the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jitcount.counting.pricing import UnsupportedOpError, add_up, counted_kernels
from jitcount.counting.queries import Queries
from jitcount.display.table import MODULE, Column, Row, Table, Tabular, footnotes
from jitcount.display.text import format_count, format_energy
from jitcount.errors import BadValueError, check_amount, check_name, module_label
from jitcount.graph import Inputs, Op
from jitcount.handles import macs
from jitcount.hardware.crossbar import add

CONVENTIONS = ("spikes", "neurobench")
_KINDS = ("accumulates", "macs")


@dataclass(frozen=True, repr=False)
class SynapticEnergy(Tabular):
    """Results under one convention and one pair of prices add with `+`."""

    convention: str
    accumulate_pj: float
    mac_pj: float
    warnings: list[str]
    _gaps: list[str]
    _counts: dict[str, dict[str, int]]

    @property
    def accumulates(self) -> int:
        return self._counts[""]["accumulates"]

    @property
    def macs(self) -> int:
        return self._counts[""]["macs"]

    @property
    def energy_pj(self) -> float:
        return self._energy(self._counts[""])

    def _energy(self, counts: dict[str, int]) -> float:
        return counts["accumulates"] * self.accumulate_pj + counts["macs"] * self.mac_pj

    def by_module(self) -> dict[str, float]:
        """Energy in picojoules up the module tree."""
        return {name: self._energy(counts) for name, counts in self._counts.items()}

    def __add__(self, other: SynapticEnergy) -> SynapticEnergy:
        if not isinstance(other, SynapticEnergy):
            return NotImplemented
        if any(
            getattr(self, name) != getattr(other, name) for name in ("convention", "accumulate_pj", "mac_pj")
        ):
            raise BadValueError("synaptic energies under different conventions or prices do not add")
        warnings, gaps = (
            list(dict.fromkeys(each)) for each in (self.warnings + other.warnings, self._gaps + other._gaps)
        )
        return replace(self, warnings=warnings, _gaps=gaps, _counts=add(self._counts, other._counts))

    def __radd__(self, other: Any) -> SynapticEnergy:
        return self if other == 0 else NotImplemented

    def _table(self, for_export: bool = False) -> Table:
        columns = [MODULE, Column("accumulates", "accumulates", "count"), Column("macs", "MACs", "count")]
        rows = [
            Row({"module": name, **counts, "energy_pj": self._energy(counts)}, name.count(".") + bool(name))
            for name, counts in self._counts.items()
            if not name or any(counts.values())
        ]
        rows[0].incomplete = {"energy_pj": " ".join(self._gaps)} if self._gaps else {}
        heading = (
            f"Synaptic energy ({self.convention} convention): "
            f"{format_energy(self.energy_pj)}{'*' * bool(self._gaps)} "
            f"for {format_count(self.accumulates)} accumulates at {self.accumulate_pj:g} pJ "
            f"and {format_count(self.macs)} MACs at {self.mac_pj:g} pJ"
        )
        notes = footnotes(self._gaps) + [each for each in self.warnings if each not in self._gaps]
        return Table([*columns, Column("energy_pj", "energy", "energy")], rows, [heading], notes)


def _split(op: Op, convention: str) -> dict[str, int] | None:
    """The kernel's accumulates or MACs; None if they cannot be told."""
    rule = macs.find(op.call.schema)
    dense = rule(Inputs(op.call), op.call.outputs) if rule else None
    activity = op.synapse.activity if op.synapse else None
    if not dense or activity is None:
        return {} if dense == 0 else None
    if convention == "spikes":
        return {"accumulates": activity.synops} if activity.spiking else {"macs": dense}
    return (
        None
        if activity.effective is None
        else {"accumulates" if activity.ternary else "macs": activity.effective}
    )


def count_synaptic_ops(
    queries: Queries, accumulate_pj: float, mac_pj: float, convention: str
) -> SynapticEnergy:
    prices = check_amount("accumulate_pj", accumulate_pj), check_amount("mac_pj", mac_pj)
    check_name("convention", convention, CONVENTIONS)
    graph = queries.detailed_graph("synaptic energy", activity=True)
    items, gaps = [], dict.fromkeys(graph.run.gaps)
    for op in counted_kernels(graph, queries.settings):
        counts = _split(op, convention)
        if counts is None:
            where = module_label(graph.module_of(op).name)
            gaps[f"Not counted: {op.name} in {where}, whose products cannot be seen."] = None
        else:
            items.append((op.scope, counts))
    if gaps and queries.settings.strict:
        raise UnsupportedOpError(f"strict: {next(iter(gaps))}")
    totals = add_up(graph, items, queries.settings.ancestor_mode)
    by_name = {
        module.name: {kind: each.get(kind, 0) for kind in _KINDS}
        for module, each in zip(graph.modules, totals)
    }
    return SynapticEnergy(convention, *prices, [*gaps, *graph.run.activity_caveats()], list(gaps), by_name)
