"""What traffic assumes of values that a run did not have, and the notes that say so."""

from __future__ import annotations

from collections.abc import Iterable

from jitcount.graph import Call, Graph, Inputs
from jitcount.handles import memory
from jitcount.handles.registry import family, names
from jitcount.handles.routing import GROUPED
from jitcount.handles.touched import PARTLY_READ, tally_names

_EXPERTS = (
    "The routing of tokens had no values, so memory traffic assumes that they spread over as many experts "
    "as they can."
)
_INDICES = (
    "Some indices or sampling positions had no values, so memory traffic assumes that they are as distinct "
    "as they can be."
)
MASKS = "Some masks had no values, so memory traffic leaves out the elements that they select."
_NOTES = (_EXPERTS, _INDICES, MASKS)

_MASKING = names("masked_fill masked_scatter masked_scatter_backward")


def assumption_for(call: Call) -> str | None:
    """The note for this call if it has no tallies; None if its traffic needs none, or is then a gap."""
    rule = memory.find_total(call.schema)
    if rule is None or PARTLY_READ.get(call.schema) is None:
        return None
    try:
        assumed = rule(Inputs(call), call.outputs)
        for_one_place = rule(Inputs(call, tallies=dict.fromkeys(tally_names(call), 1)), call.outputs)
    except Exception:  # the pricer reports a rule that raises
        return None
    if assumed is None or for_one_place is None:
        return None
    if family(call.schema.name) in _MASKING:
        return MASKS if assumed < for_one_place else None
    if assumed <= for_one_place:
        return None
    return _EXPERTS if call.schema.name in GROUPED else _INDICES


def assumptions_among(notes: Iterable[str | None]) -> list[str]:
    """Those of these notes that are on traffic, each once, in a fixed order."""
    given = set(notes)
    return [note for note in _NOTES if note in given]


def with_assumptions(graph: Graph) -> Graph:
    """For a graph from a file, which may be older than tallies and their notes."""
    calls = {op.call for op in graph.kernels if op.tallies is None and op.totals is None}
    for note in assumptions_among(map(assumption_for, calls)):
        if note not in graph.run.notes:
            graph = graph.with_note(note)
    return graph
