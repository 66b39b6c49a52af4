"""Reads and writes saved analyses."""

from __future__ import annotations

import codecs
import gzip
import os
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from jitcount.counting.queries import Queries
from jitcount.counting.settings import Settings
from jitcount.errors import BadTypeError, JitcountError
from jitcount.graph import Graph
from jitcount.saved.format import FORMAT, VERSION, Document, Inconsistent, from_document, to_document
from jitcount.saved.validation import check_document, check_graph
from jitcount.sources import Source

MAX_BYTES = 256 * 1024**2  # after decompression
MAX_NESTING = 64

_STRING = re.compile(rb'"[^"]*"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b'[]{}"'))
_SQUARE = bytes.maketrans(b"{}", b"[]")


class FileError(JitcountError):
    """A file cannot be read or written."""


class _Header(msgspec.Struct):
    format: Any = None
    version: Any = None


def as_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise BadTypeError(f"a path is needed, not {type(path).__name__}")
    return Path(path).expanduser()


def write_atomically(path: Any, data: bytes) -> None:
    """The file is replaced in one step, so a reader or a crash sees the old one or the new one."""
    target = as_path(path)
    temporary = None
    try:
        if target.exists() and not target.is_file() and not target.is_dir():
            target.write_bytes(data)  # a device or a pipe, which must not be replaced
            return
        real = Path(os.path.realpath(target))
        temporary = real.parent / f".{real.name[:100]}.{os.urandom(6).hex()}.tmp"
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if real.is_file():
            shutil.copymode(real, temporary)
        os.replace(temporary, real)
    except OSError as error:
        raise FileError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        if temporary is not None:
            with suppress(OSError):
                temporary.unlink()


def save(path: Any, graph: Graph, settings: Settings) -> None:
    target = as_path(path)
    try:
        data = msgspec.json.encode(to_document(graph, settings), order="deterministic") + b"\n"
    except UnicodeError as error:
        raise FileError(
            f"cannot write {target}: a name or constant is not valid Unicode ({error})"
        ) from error
    if len(data) > MAX_BYTES:
        raise FileError(
            f"cannot write {target}: it would pass the limit of {MAX_BYTES >> 20} MiB, and not open again; "
            "record with totals_only=True"
        )
    write_atomically(target, gzip.compress(data, 6, mtime=0) if target.suffix.lower() == ".gz" else data)


def load(path: Any) -> Queries:
    source = as_path(path)
    try:
        graph, settings = _decode(_read(source))
    except FileError as error:
        raise FileError(f"cannot open {source}: {error}") from error.__cause__
    return Queries(Source(graph), settings)


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            is_gzip = file.peek(2)[:2] == b"\x1f\x8b"
            too_large = not is_gzip and os.fstat(file.fileno()).st_size > MAX_BYTES
            stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
            blocks: list[bytes] = []
            while not too_large and (block := stream.read(1 << 20)):
                blocks.append(block)
                too_large = (len(blocks) - 1 << 20) + len(block) > MAX_BYTES
    except EOFError as error:
        raise FileError("the compressed file is cut short") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FileError(f"the compressed file is damaged ({error})") from error
    except OSError as error:
        raise FileError(error.strerror or str(error)) from error
    if too_large:
        raise FileError(f"it is too large: the limit is {MAX_BYTES >> 20} MiB, after decompression")
    data = b"".join(blocks)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes it
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def _nested_too_deep(data: bytes) -> bool:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = unescaped.translate(_SQUARE, _NOT_BRACKETS).replace(b'""', b"")
    brackets = _STRING.sub(b"", skeleton).partition(b'"')[0]
    for _ in range(MAX_NESTING):  # each pass takes off the innermost level
        if b"[" * (MAX_NESTING + 1) in brackets:
            return True
        if b"[]" not in brackets:
            return False
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets


def _decode(data: bytes) -> tuple[Graph, Settings]:
    if not data or data.isspace():
        raise FileError("the file is empty")
    if _nested_too_deep(data):
        raise FileError(f"it is nested too deep: the limit is {MAX_NESTING} levels")
    try:
        header = msgspec.json.decode(data, type=_Header)
    except msgspec.ValidationError as error:
        raise FileError("it is JSON, but not a jitcount report") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        if "truncated" in str(error):
            raise FileError("the file is cut short: its JSON ends too early") from error
        raise FileError(f"it is not a jitcount report, or is damaged: not valid JSON ({error})") from error
    if header.format != FORMAT:
        raise FileError("it is JSON, but not a jitcount report")
    if type(header.version) is not int or header.version < 1:
        raise FileError(f"its format version is no whole number from 1 up: {header.version!r:.40}")
    if header.version > VERSION:
        raise FileError(
            f"it has the newer format version {header.version}, and this jitcount reads up to {VERSION}; "
            "upgrade jitcount"
        )
    try:
        document = msgspec.json.decode(data, type=Document)
        check_document(document)
        graph, settings = from_document(document)
        check_graph(graph, settings)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise FileError(
            f"the report is damaged: a field is missing or has the wrong type ({error})"
        ) from error
    except Inconsistent as error:
        raise FileError(f"the report is damaged: {error}") from None
    return graph, settings
