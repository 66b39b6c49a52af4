"""The energy estimate of spiking-network papers: accumulates for spikes, MACs for the rest."""

from __future__ import annotations

from dataclasses import dataclass

from jitcount.counting.counts import Amounts
from jitcount.counting.queries import Queries
from jitcount.counting.work import Work, contractions_in
from jitcount.display.table import MODULE, Column, Row, Table
from jitcount.display.text import format_count, format_energy
from jitcount.errors import check_amount, check_name
from jitcount.gaps import marked
from jitcount.graph import Activity
from jitcount.hardware.energy import Energy, Ledger

CONVENTIONS = ("spikes", "neurobench")
# For 45 nm and FP32.
ACCUMULATE_PJ = 0.9
MAC_PJ = 4.6


@dataclass(frozen=True, repr=False)
class SynapticEnergy(Energy):
    """Accumulates and MACs, each at one price. Results under one convention and one pair of prices add."""

    TERMS = ("convention", "accumulate_pj", "mac_pj")
    UNLIKE = "synaptic energies under different conventions or prices"

    convention: str
    accumulate_pj: float
    mac_pj: float

    @property
    def accumulates(self) -> int:
        """Of the layers whose input is spiking."""
        return self._counts("")["accumulates"]

    @property
    def macs(self) -> int:
        """Of the other layers."""
        return self._counts("")["macs"]

    @property
    def energy_pj(self) -> float:
        """The total, in picojoules."""
        return self._energy("")

    def by_module(self) -> dict[str, float]:
        """Energy in picojoules up the module tree."""
        return {name: self._energy(name) for name in self.account.amounts[self.account.ancestor_mode]}

    def figures(self) -> dict[str, float]:
        """The total."""
        return {"synaptic_energy_pj": self.energy_pj}

    def _counts(self, module: str) -> Amounts:
        return {"accumulates": 0, "macs": 0} | self.account.amounts[self.account.ancestor_mode][module]

    def _energy(self, module: str) -> float:
        counts = self._counts(module)
        return counts["accumulates"] * self.accumulate_pj + counts["macs"] * self.mac_pj

    def as_table(self, for_export: bool = False) -> Table:
        """A row for each module that costs anything, or that has a gap."""
        columns = [
            MODULE,
            Column("accumulates", "accumulates", "count"),
            Column("macs", "MACs", "count"),
            Column("energy_pj", "energy", "energy"),
        ]
        rows = []
        for name, energy in self.by_module().items():
            counts, gaps = self._counts(name), self.account.gaps_in(name)
            if not name or any(counts.values()) or any(gap.kind != "run" for gap in gaps):
                depth = len(name.split(".")) if name else 0
                values = {"module": name, **counts, "energy_pj": energy}
                rows.append(Row(values, depth, gaps=dict.fromkeys([*counts, "energy_pj"], gaps)))
        heading = (
            f"Synaptic energy ({self.convention} convention): "
            f"{marked(format_energy(self.energy_pj), self.gaps)} "
            f"for {format_count(self.accumulates)} accumulates at {self.accumulate_pj:g} pJ "
            f"and {format_count(self.macs)} MACs at {self.mac_pj:g} pJ"
        )
        return Table(columns, rows, [heading], self.account.remarks, self.gaps)


def price_synapses(
    queries: Queries, convention: str, accumulate_pj: float = ACCUMULATE_PJ, mac_pj: float = MAC_PJ
) -> SynapticEnergy:
    """Applies the model to the `macs` and `synops` of a run."""
    accumulate_pj = check_amount("accumulate_pj", accumulate_pj)
    mac_pj = check_amount("mac_pj", mac_pj)
    check_name("convention", convention, CONVENTIONS)
    ledger = Ledger(queries, "synaptic energy", metrics=("macs", "synops"), activity=True)
    for work in ledger.work:
        counts = _accumulates_or_macs(work, convention)
        if counts is None:
            ledger.leave_out(work.op, "hidden", work.op.name)
        else:
            ledger.charge(work.op, counts)
    return SynapticEnergy(ledger.close(), convention, accumulate_pj, mac_pj)


def _accumulates_or_macs(work: Work, convention: str) -> Amounts | None:
    """None if they cannot be told."""
    kernels = [kernel for entry in work.entries["macs"] for kernel in contractions_in(entry)]
    activities = [kernel.synapse.activity for kernel in kernels if kernel.synapse and kernel.synapse.activity]
    are_all_seen = len(activities) == len(kernels)

    if work.has_handle("synops") and work.amount("synops"):
        # A handle is set on every call of an operator, and so on those whose input is plainly dense too.
        is_dense = kernels and are_all_seen and not any(activity.ternary for activity in activities)
        return {"accumulates": work.amount("synops"), "macs": work.amount("macs") if is_dense else 0}
    if work.is_unsupported("macs"):
        return None
    if not work.amount("macs"):
        return {}
    if not are_all_seen:  # spikes may enter a fused kernel, unless the user says that none do
        return {"macs": work.amount("macs")} if work.is_waived("synops") else None
    if convention == "spikes":
        return _by_spikes(work, activities)
    return _by_neurobench(work, activities)


def _by_spikes(work: Work, activities: list[Activity]) -> Amounts | None:
    spiking = [activity.spiking for activity in activities]
    if not any(spiking):
        return {"macs": work.amount("macs")}
    if not all(spiking) or work.is_unsupported("synops"):
        return None  # one handle's count cannot be split between spiking kernels and others
    return {"accumulates": work.amount("synops")}


def _by_neurobench(work: Work, activities: list[Activity]) -> Amounts | None:
    if any(activity.effective is None for activity in activities):
        return None
    effective = sum(activity.effective or 0 for activity in activities)
    ternary = [activity.ternary for activity in activities]
    if not any(ternary):
        return {"macs": work.amount("macs") if work.has_handle("macs") else effective}
    if not all(ternary):
        return None
    return {} if work.is_waived("synops") else {"accumulates": effective}
