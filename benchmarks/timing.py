"""What the benchmarks share: paired timing, child processes, and a table of targets.

A time says as much about the machine's moment as about the code. So contenders take turns, a ratio is taken
within each round, and the median of those ratios is judged. Where a process's heap and addresses matter too,
the whole measurement is repeated in new processes, and their median is judged.
"""

import gc
import json
import statistics
import subprocess
import sys
import time

from tabulate import tabulate


def seconds_of(function):
    gc.collect()
    gc.freeze()  # or each collection would visit all that the model libraries hold, for longer than the run
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


class Race:
    """Runs each contender once a round, after a round that warms up. `timer` gives the seconds of one."""

    def __init__(self, contenders, rounds, timer=seconds_of):
        names = list(contenders)
        self._times = {name: [] for name in names}
        for name in names:
            timer(contenders[name])
        for number in range(rounds):
            # Each inherits the caches and the heap of the one before it, so the order turns round.
            for name in names if number % 2 else reversed(names):
                self._times[name].append(timer(contenders[name]))

    def seconds(self, name):
        return statistics.median(self._times[name])

    def ratio(self, name, other):
        """The median, over the rounds, of one's time over the other's."""
        return statistics.median(own / theirs for own, theirs in zip(self._times[name], self._times[other]))


def peak_rss():
    """Bytes. Linux only; `ru_maxrss` would include the parent's memory from before the exec."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def child_command(module, *arguments):
    return [sys.executable, "-W", "ignore", "-m", module, "--child", *map(str, arguments)]


def in_child(module, *arguments):
    """Runs `python -m module --child ...`, and returns the JSON of its last line."""
    output = subprocess.run(
        child_command(module, *arguments), check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return json.loads(output.splitlines()[-1])


def in_children(count, module, *arguments):
    """For children that each print a mapping of figures: by name, the figure of each process."""
    results = [in_child(module, *arguments) for _ in range(count)]
    return {name: [result[name] for result in results] for name in results[0]}


class Targets:
    """Each is given one figure, or a list of them whose median is judged."""

    def __init__(self):
        self._rows = []
        self._all_met = True

    def at_least(self, what, figures, target):
        self._add(what, figures, f">= {target:g}", lambda median: median >= target)

    def at_most(self, what, figures, target):
        self._add(what, figures, f"<= {target:g}", lambda median: median <= target)

    def _add(self, what, figures, goal, is_met):
        figures = figures if isinstance(figures, list) else [figures]
        median = statistics.median(figures)
        spread = f"{min(figures):.3f} to {max(figures):.3f}" if len(figures) > 1 else ""
        self._rows.append([what, median, spread, goal, "met" if is_met(median) else "MISSED"])
        self._all_met &= is_met(median)

    def finish(self):
        """Prints the table, and returns the exit code."""
        print(tabulate(self._rows, ["target", "measured", "over processes", "goal", ""], floatfmt=".3f"))
        return 0 if self._all_met else 1
