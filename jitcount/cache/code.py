"""What the cache key needs to know about Python code: whose it is, and which names it reads."""

from __future__ import annotations

import ast
import hashlib
import linecache
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ADDERS = ("append", "extend", "add")


def is_library_file(filename: str) -> bool:
    installed = {"site-packages", "dist-packages"} & set(Path(filename).parts)
    return bool(installed) or filename.startswith((_STANDARD_LIBRARY, "<frozen"))


@cache
def library_stamp(module_name: str) -> str | None:
    """The version and source of an installed module, or None for the user's own."""
    package = module_name.partition(".")[0]
    if module_name == "__main__" or package not in sys.modules:
        return None
    if package in sys.stdlib_module_names or package in ("torch", "jitcount"):
        return module_name  # their versions are in every key
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    if filename is None or not is_library_file(filename):
        return None
    digest = hashlib.sha256(Path(filename).read_bytes()).hexdigest() if Path(filename).is_file() else ""
    return f"{module_name} {getattr(sys.modules[package], '__version__', '')} {digest}"


def names_in(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(names_in, nested))


@lru_cache(maxsize=64)
def _functions_by_line(source: str) -> dict[int, list[ast.AST]]:
    functions: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            functions.setdefault(first, []).append(node)
    return functions


def _written_targets(function: ast.AST) -> Iterator[ast.AST]:
    """The `log` of `log.append(x)`, and the `calls` of `calls += 1` or `calls["n"] += 1`."""
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in _ADDERS and _is_discarded(function, node):
                yield node.func.value
        elif isinstance(node, ast.AugAssign) and isinstance(node.value, ast.Constant):
            yield node.target.value if isinstance(node.target, ast.Subscript) else node.target


def _is_discarded(function: ast.AST, call: ast.Call) -> bool:
    returns_nothing = getattr(call.func, "attr", "") != "add"  # a tensor's add returns its result
    return returns_nothing or any(
        isinstance(node, ast.Expr) and node.value is call for node in ast.walk(function)
    )


def write_only_names(code: CodeType) -> set[str]:
    """Names and attributes that the function only counts or logs into. Their contents cannot steer it."""
    try:
        functions = _functions_by_line("".join(linecache.getlines(code.co_filename))).get(
            code.co_firstlineno, []
        )
    except (SyntaxError, ValueError):
        return set()
    written: set[str] = set()
    read: set[str] = set()
    for function in functions:
        targets = set(_written_targets(function))
        for node in ast.walk(function):
            if isinstance(node, (ast.Name, ast.Attribute)):
                (written if node in targets else read).add(
                    node.id if isinstance(node, ast.Name) else node.attr
                )
    return written - read
