"""Notes on each op what its cost depends on beside shapes."""

from __future__ import annotations

from jitcount.capture.base.storages import Storages
from jitcount.capture.kernels.protocols import Kernel
from jitcount.capture.kernels.readers import Readers
from jitcount.graph import Op


class Tallies:
    """A listener that fills `Op.tallies` and `Op.precision`. It never has a value computed."""

    def __init__(self, storages: Storages, readers: Readers) -> None:
        self.read_values = False  # other values of the same shapes may give other tallies
        self.read_random = False  # and so may other random numbers
        self._storages = storages
        self._readers = readers

    def on_kernel(self, op: Op, kernel: Kernel) -> None:
        """No kernel is tallied yet."""

    def notes(self) -> list[str]:
        """What the counts of this run assume."""
        return []
