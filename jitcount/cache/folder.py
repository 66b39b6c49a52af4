"""A folder of saved captures, named by key. Writes are atomic, so processes can share it."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from jitcount.counting.settings import Settings
from jitcount.display.table import Column, Row, Table
from jitcount.errors import warn
from jitcount.graph import Graph
from jitcount.saved import files

_SUFFIX = ".jitcount.json.gz"
_ENTRY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{32})?" + re.escape(_SUFFIX))
_LEFT_BY_A_CRASH = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]+\.tmp")


class CacheFolder:
    def __init__(self, folder: Any) -> None:
        self._folder = files.as_path(folder)

    def get(self, key: str) -> Graph | None:
        path = self._folder / (key + _SUFFIX)
        try:
            if not path.exists():
                return None
            graph = files.load(path).graph()
            if graph.run.versions.pop("cache_key", None) != key:
                raise files.FileError(f"{path} belongs to another key")
            return graph
        except (files.FileError, OSError) as error:
            warn(f"A cache entry is unusable, so the model is counted again: {error}")
            return None

    def has_entries_by_value(self, key: str) -> bool:
        with suppress(OSError):
            return any(self._folder.glob(f"{key}-*{_SUFFIX}"))
        return False

    def put(self, key: str, graph: Graph) -> None:
        graph.run.versions["cache_key"] = key
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            files.save(self._folder / (key + _SUFFIX), graph, Settings())
        except (files.FileError, OSError) as error:
            warn(f"The result was not cached: {error}")
        finally:
            del graph.run.versions["cache_key"]

    def _paths(self, *patterns: re.Pattern[str]) -> list[Path]:
        """Only files that we named; the folder may hold the user's own."""
        try:
            return sorted(
                path for path in self._folder.iterdir() if any(each.fullmatch(path.name) for each in patterns)
            )
        except OSError as error:
            raise files.FileError(f"cannot read the cache folder {self._folder}: {error.strerror}") from error

    def listing(self) -> Table:
        rows = []
        for path in self._paths(_ENTRY):
            with suppress(FileNotFoundError):  # another process cleared it
                status = path.stat()
                written = datetime.fromtimestamp(status.st_mtime).isoformat(" ", "seconds")
                row = Row(
                    {"key": path.name.removesuffix(_SUFFIX), "bytes": status.st_size, "written": written}
                )
                row.shown["key"] = path.name[:12]
                try:
                    graph = files.load(path).graph()
                    row.values.update(model=graph.modules[0].type_name, inputs=graph.run.inputs)
                except files.FileError:
                    row.values["model"] = "(damaged)"
                rows.append(row)
        columns = [
            *(Column(key, key) for key in ("key", "model", "inputs", "written")),
            Column("bytes", "size", "bytes"),
        ]
        return Table(
            columns, rows, [f"{len(rows)} {'entry' if len(rows) == 1 else 'entries'} in {self._folder}"]
        )

    def clear(self) -> int:
        paths = self._paths(_ENTRY, _LEFT_BY_A_CRASH)
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise files.FileError(f"cannot remove {path}: {error.strerror}") from error
        return len(paths)
