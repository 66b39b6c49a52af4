"""What each subcommand does."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from fractions import Fraction

from jitcount.analysis import Analysis, load
from jitcount.cache.folder import CacheFolder
from jitcount.cli.output import DATA_FORMATS, FORMATS, render, write
from jitcount.cli.views import Views, split_names
from jitcount.display.table import Tabular
from jitcount.display.text import printable
from jitcount.errors import BadValueError, check_name
from jitcount.report import difference

OK, OVER_LIMIT, ERROR, INCOMPLETE = 0, 1, 2, 3


def _check_output(options: Namespace, *sources: str | None) -> None:
    options.format = check_name("format", {"md": "markdown"}.get(options.format, options.format), FORMATS)
    taken = {os.path.realpath(source) for source in sources if source}
    for path in (getattr(options, name, None) for name in ("save", "output", "html")):
        if path not in (None, "-"):
            if os.path.realpath(path) in taken:
                raise BadValueError(f"writing {path} would overwrite a file that this command uses")
            taken.add(os.path.realpath(path))


def _emit(options: Namespace, results: Mapping[str, Tabular], page: Callable[[], str]) -> None:
    if options.html == "-":
        write(page(), options.output)
        return
    if options.html is not None:
        write(page(), options.html)
    write(render(results, options.format), options.output)


def _present(analysis: Analysis, views: Views, options: Namespace) -> int:
    results = views.results(analysis)
    report = results["report"]
    if len(results) > 1 and (options.format in DATA_FORMATS or "comparison" in results):
        del results["report"]
    _emit(options, results, lambda: views.page(report, results))
    return OK


def run(options: Namespace) -> int:
    input_files = [word.rpartition("=")[2] for words in options.input for word in words]
    _check_output(options, options.target.rpartition(":")[0], *input_files)
    views = Views(options)
    from jitcount.cli.running import analyse

    with redirect_stdout(sys.stderr):  # what the model prints must not end up in a CSV
        analysis = analyse(options, views.needs_activity)
    views.configure(analysis)
    if options.save:
        analysis.save(options.save)
    return _present(analysis, views, options)


def show(options: Namespace) -> int:
    _check_output(options, options.file)
    views, analysis = Views(options), load(options.file)
    views.configure(analysis)
    return _present(analysis, views, options)


def _parse_limit(text: str) -> Fraction:
    match = re.fullmatch(r"\s*\+?(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    if match is None or (not match[2] and 0 < float(match[1]) < 1):  # 0.05 may mean 5% or 0.05%
        raise BadValueError(f"--fail-above takes a percentage such as 5% or 0.5%, not {text!r}")
    return Fraction(match[1]) / 100


def diff(options: Namespace) -> int:
    _check_output(options, options.before, options.after)
    limit = None if options.fail_above is None else _parse_limit(options.fail_above)
    result = difference.diff(options.before, options.after, metrics=split_names(options.metric))
    _emit(options, {"diff": result}, result.to_html)
    if limit is None:
        return OK
    over = [
        f"{name} grew by {each.growth:.2%}"
        for name, each in result.items()
        if each.after > each.before * (1 + limit)
    ]
    incomplete = [name for name, each in result.items() if each.incomplete]
    if over:
        print(f"jitcount: over the limit of {float(limit * 100):g}%: {', '.join(over)}", file=sys.stderr)
    elif incomplete:
        print(f"jitcount: cannot vouch for the limit; incomplete: {', '.join(incomplete)}", file=sys.stderr)
    return OVER_LIMIT if over else INCOMPLETE if incomplete else OK


def cache(options: Namespace) -> int:
    _check_output(options)
    folder = CacheFolder(options.folder)
    if options.action == "clear":
        print(printable(f"Removed {folder.clear()} from {options.folder}"))
    else:
        write(render({"cache": folder.listing()}, options.format), options.output)
    return OK


def demo(options: Namespace) -> int:
    from jitcount.cli.demo import show_demo

    show_demo()
    return OK
