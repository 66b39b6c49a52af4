"""What a user can change about an analysis without running the model again."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

ANCESTOR_MODES = ("owner", "caller")
TRACER_WARNINGS = ("all", "no_tracer_warning", "none")


class Settings(Struct):
    metric: str = "flops"
    ancestor_mode: Literal["owner", "caller"] = "owner"
    strict: bool = False
    ignored_ops: frozenset[str] = frozenset()
    ignored_modules: frozenset[str] = frozenset()
    ignored_classes: frozenset[str] = frozenset()
    without_rules: frozenset[str] = frozenset()  # metrics whose built-in rules were cleared
    warn_unsupported: bool = True
    warn_uncalled: bool = True
    tracer_warnings: Literal["all", "no_tracer_warning", "none"] = "no_tracer_warning"
    # By metric and operator: a handle, or None to ignore the op.
    handles: dict[str, dict[str, Any]] = field(default_factory=dict)

    def copy(self, **changes: Any) -> Settings:
        return replace(self, handles={metric: dict(each) for metric, each in self.handles.items()}, **changes)
