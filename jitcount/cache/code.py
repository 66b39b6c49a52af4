"""What the cache key needs to know about Python code: whose it is, and which names it uses.

The user's code changes all the time, so the key follows all that it refers to. Doing so for torch or
transformers would reach the whole interpreter, so an installed module is summed up by a *stamp*.
"""

from __future__ import annotations

import hashlib
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import CodeType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


def is_library_file(filename: str) -> bool:
    """Whether the file belongs to Python or to an installed package."""
    if filename.startswith((_STANDARD_LIBRARY, "<frozen")):
        return True
    return any(folder in _INSTALL_FOLDERS for folder in Path(filename).parts)


@cache
def library_stamp(module_name: str) -> str | None:
    """Text that changes when an installed module does, or None for a module of the user's own."""
    package = module_name.partition(".")[0]
    if module_name == "__main__" or package not in sys.modules:
        return None
    if package in sys.stdlib_module_names or package in ("torch", "jitcount"):
        return module_name  # their versions are in every key
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    if filename is None or not is_library_file(filename):
        return None
    version = getattr(sys.modules[package], "__version__", "")
    path = Path(filename)
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
    return f"{module_name} {version} {digest}"


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code names, in its nested functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_in(constant)
    return names
