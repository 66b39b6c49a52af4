"""What a schema's tags say about a kernel's work.

torch's tags describe torch's kernels well. A custom op may carry the same tags, or declare that it returns a
view, and still compute anything. So they are believed only in torch's own namespaces.
"""

from jitcount.graph import Schema

_NAMESPACES_OF_TORCH = {"aten", "prim", "prims", "c10d", "_c10d_functional", "inductor"}


def is_known_as(schema: Schema, tag: str) -> bool:
    """Whether the kernel has this tag, and is torch's own."""
    return tag in schema.tags and schema.name.partition("::")[0] in _NAMESPACES_OF_TORCH
