"""Finds the counters and logs that a function adds to and never reads.

A forward that runs `calls += 1` or `shapes.append(x.shape)` changes a variable that it refers to. If that
variable were part of the cache key, the model would never have the same key twice. It is safe to leave out,
since what is never read cannot steer the run. In doubt, a name counts as read: that costs only a miss.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

from jitcount.cache.code import names_in

_PLAIN_LOGS = (int, float, list, set, dict)  # another class's `append` or `+=` may do real work


def is_log(name: str, value: object, write_only: set[str]) -> bool:
    """Whether the variable is a plain counter or container that the code only adds to."""
    return name in write_only and type(value) in _PLAIN_LOGS


def write_only_names(code: CodeType) -> set[str]:
    """Names and attributes that the function only counts or logs into. Empty if its text is not at hand."""
    try:
        functions_by_line = _functions_by_line("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return set()
    written: set[str] = set()
    read: set[str] = set()
    for function in functions_by_line.get(code.co_firstlineno, []):  # lambdas may share a line
        targets = set(_targets_added_to(function))
        for node, name in _named_nodes(function):
            if node in targets:
                written.add(name)
            else:
                read.add(name)
    return written - read


def write_only_in_all(methods: Sequence[CodeType]) -> set[str]:
    """What one of a class's methods only adds to, and none of them reads."""
    written: set[str] = set()
    read: set[str] = set()
    for code in methods:
        write_only = write_only_names(code)
        written |= write_only
        read |= names_in(code) - write_only
    return written - read


@lru_cache(maxsize=64)
def _functions_by_line(text: str) -> dict[int, list[ast.AST]]:
    """A file's functions, by the line that their code gives as its first: that of a decorator, if any."""
    functions: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
            first_line = min(each.lineno for each in (node, *decorators))
            functions.setdefault(first_line, []).append(node)
    return functions


def _named_nodes(function: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            yield node, node.id
        elif isinstance(node, ast.Attribute):
            yield node, node.attr


def _targets_added_to(function: ast.AST) -> Iterator[ast.AST]:
    """The `log` of `log.append(x)`, and the `calls` of `calls += 1` or `calls["n"] += 1`."""
    discarded = {node.value for node in ast.walk(function) if isinstance(node, ast.Expr)}
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            method = node.func.attr
            # A set's `add` returns nothing, but a tensor's returns the sum.
            if method in ("append", "extend") or (method == "add" and node in discarded):
                yield node.func.value
        elif isinstance(node, ast.AugAssign) and isinstance(node.value, ast.Constant):
            yield node.target.value if isinstance(node.target, ast.Subscript) else node.target
