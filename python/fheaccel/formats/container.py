"""Safetensors files with a version and checksums: written atomically, read a tensor at a time.

The safetensors library wants every tensor in memory to write a file, and maps the whole of one to
read it. That needs its size in address space, and crashes the process if the file then shrinks.
"""

from __future__ import annotations

import json
import math
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fheaccel.support import limits
from fheaccel.support.arrays import Array
from fheaccel.support.errors import FileError
from fheaccel.support.paths import SECRET_KINDS, replacing

Buffer: TypeAlias = bytes | bytearray | memoryview

FORMAT_VERSION = 2
_CODES = {
    "uint8": "U8",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "uint32": "U32",
    "float32": "F32",
    "float64": "F64",
}
_MALFORMED = LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError
_PIECE_BYTES = 16 << 20
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


@dataclass(frozen=True)
class Tensor:
    """Made only when it is written, so that large keys are never in memory twice."""

    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], Array]


def _checksum(data: Array | bytes) -> str:
    return f"{zlib.crc32(data if isinstance(data, bytes) else data.data):08x}"


def _checksummed_parts(dtype: str, shape: Sequence[int]) -> int:
    """Each limb of a polynomial has its own checksum, so that a rank can read just its share."""
    return shape[0] if dtype == "uint32" else 1


def _size(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _header(
    kind: str, contents: str, tensors: Mapping[str, Tensor], checksums: Mapping[str, str]
) -> bytes:
    listed = compact_json(checksums)
    metadata = {
        "format": "fheaccel",
        "version": str(FORMAT_VERSION),
        "kind": kind,
        "checksum": _checksum(f"{kind}{contents}{listed}".encode()),
        "contents": contents,
        "checksums": listed,
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + _size(tensor.dtype, tensor.shape)
        code = _CODES[tensor.dtype]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _check_extent(header: bytes) -> None:
    """Parsing takes time and memory for each value, so they are counted first."""
    limits.HEADER_BYTES.check(len(header))
    limits.HEADER_VALUES.check(sum(map(header.count, (b",", b"[", b"{"))))


def pieces(kind: str, contents: Any, tensors: Mapping[str, Tensor]) -> tuple[int, Iterator[Buffer]]:
    """A file's size, and its bytes in order. Each tensor is made twice: the header comes first,
    and has their checksums."""
    text, tensors = compact_json(contents), _in_order(tensors)
    size = len(_blank_header(kind, text, tensors))
    size += sum(_size(tensor.dtype, tensor.shape) for tensor in tensors.values())

    def made() -> Iterator[Buffer]:
        checksums = {name: _checksums(tensor, _made(tensor)) for name, tensor in tensors.items()}
        yield _header(kind, text, tensors, checksums)
        yield from (_made(tensor).reshape(-1).view(np.uint8).data for tensor in tensors.values())

    return size, made()


def write(
    path: Path, kind: str, contents: Any, tensors: Mapping[str, Tensor], over_secret: bool = False
) -> None:
    text, tensors, checksums = compact_json(contents), _in_order(tensors), dict[str, str]()
    start = len(_blank_header(kind, text, tensors))
    with replacing(path, kind in SECRET_KINDS, over_secret) as file:
        file.seek(start)
        for name, tensor in tensors.items():
            checksums[name] = _checksums(tensor, array := _made(tensor))
            file.write(array.data)
        file.seek(0)
        file.write(_header(kind, text, tensors, checksums))


def _in_order(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest first, which keeps every tensor aligned."""
    return dict(sorted(tensors.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize))


def _blank_header(kind: str, text: str, tensors: Mapping[str, Tensor]) -> bytes:
    blanks = {n: _checksum(b"") * _checksummed_parts(t.dtype, t.shape) for n, t in tensors.items()}
    _check_extent((header := _header(kind, text, tensors, blanks))[8:])
    for tensor in tensors.values():
        limits.TENSOR_BYTES.check(_size(tensor.dtype, tensor.shape))
    return header


def _made(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.make(), tensor.dtype)


def _checksums(tensor: Tensor, array: Array) -> str:
    parts = array.reshape(_checksummed_parts(tensor.dtype, tensor.shape), -1)
    return "".join(map(_checksum, parts))


def compact_json(contents: Any) -> str:
    return json.dumps(contents, separators=(",", ":"))


def next_in(read: Callable[[int], bytes]) -> bytearray:
    """The bytes of one file among others in a stream. If they are malformed, Reader says how."""
    data = bytearray()

    def take(count: int) -> None:
        while count > 0 and (piece := read(min(count, _PIECE_BYTES))):
            data.extend(piece)
            count -= len(piece)

    take(9)
    with suppress(*_MALFORMED, limits.Exceeded, struct.error):
        limits.HEADER_BYTES.check(length := struct.unpack_from("<Q", data)[0])
        take(length - 1)
        _check_extent(header := bytes(data[8:]))
        entries = (entry for name, entry in json.loads(header).items() if name != "__metadata__")
        take(max((entry["data_offsets"][1] for entry in entries), default=0))
    return data


class Reader:
    def __init__(self, source: Path | Buffer) -> None:
        self.path = source if isinstance(source, Path) else None
        self.name = path = str(self.path or "the data")
        try:
            if isinstance(source, Path):
                self._open(source)
            else:
                self._bytes = np.frombuffer(source, np.uint8)
                self.size = len(self._bytes)
            self._entries = self._read_header()
            self._read_metadata(self._entries.pop("__metadata__", None))
            self._check_layout()
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror}; check the file") from error
        except limits.Exceeded as error:
            raise self.damaged(str(error)) from None
        except _MALFORMED:
            raise self.damaged("its header is malformed") from None

    def __len__(self) -> int:
        """Its tensors."""
        return len(self._entries)

    def layout(self, name: str) -> tuple[str, tuple[int, ...]]:
        entry = self._entries[name]
        return _DTYPES[entry["dtype"]], tuple(entry["shape"])

    def tensor(self, name: str, rows: Sequence[int] | None = None) -> Array:
        """All of it, or some limbs of a polynomial."""
        dtype, shape = self.layout(name)
        count, checksums = _checksummed_parts(dtype, shape), self._checksums[name]
        wanted = range(count) if rows is None else rows
        parts = np.zeros((len(wanted), math.prod(shape) // count), dtype)
        for index, part in zip(wanted, parts, strict=True):
            self._fill(part, self._entries[name]["data_offsets"][0] + index * part.nbytes)
            if _checksum(part) != checksums[8 * index : 8 * index + 8]:
                raise self.damaged(f"tensor {name} fails its checksum")
        return parts.reshape(shape) if rows is None else parts

    def verify(self) -> None:
        for name in self._entries:
            self.tensor(name)

    def damaged(self, cause: str) -> FileError:
        return FileError(f"{self.name} is damaged: {cause}; copy or save it again")

    def _open(self, path: Path) -> None:
        if not os.path.isfile(path):
            cause = "it is not a regular file" if os.path.exists(path) else "there is no such file"
            raise FileError(f"cannot read {path}: {cause}; check the path")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def _read(self, count: int, offset: int) -> bytes:
        if self.path:
            return os.pread(self._descriptor, count, offset)
        return self._bytes[offset : offset + count].tobytes()

    def _fill(self, part: Array, offset: int) -> None:
        rest = part.view(np.uint8)
        if not self.path:
            rest[:] = self._bytes[self._start + offset :][: len(rest)]
            return
        try:
            while len(rest):  # One call reads at most 2 GiB.
                if not (count := os.preadv(self._descriptor, [rest.data], self._start + offset)):
                    raise self.damaged("it was cut short after it was opened")
                rest, offset = rest[count:], offset + count
        except OSError as error:
            raise self.damaged(f"it cannot be read ({error.strerror})") from error

    def _read_header(self) -> Any:
        start = self._read(9, 0)
        if len(start) < 9:
            raise self.damaged("it is cut short" if start else "it is empty")
        if not start.endswith(b"{"):
            raise self._foreign()
        (length,) = struct.unpack("<Q", start[:8])
        limits.HEADER_BYTES.check(length)
        self._start: int = 8 + length
        if self._start > self.size:
            raise self.damaged("it is cut short, within its header")
        _check_extent(header := self._read(length, 8))
        return json.loads(header.decode())

    def _read_metadata(self, metadata: Any) -> None:
        if not metadata or metadata.get("format") != "fheaccel":
            raise self._foreign()
        if (version := int(metadata["version"])) > FORMAT_VERSION:
            raise FileError(
                f"{self.name} has the newer format version {version}, and this release reads "
                f"{FORMAT_VERSION}; upgrade fheaccel"
            )
        if version < 1:
            raise self.damaged(f"there is no format version {version}")
        kind, contents, listed = (metadata[key] for key in ("kind", "contents", "checksums"))
        if _checksum(f"{kind}{contents}{listed}".encode()) != metadata["checksum"]:
            raise self.damaged("its description fails its checksum")
        self.kind: str = kind
        self.version, self.contents = version, json.loads(contents)
        self._checksums = json.loads(listed)

    def _check_layout(self) -> None:
        """The tensors follow one another to the file's end, each with its checksums."""
        end = 0
        for name in sorted(self._entries, key=lambda name: self._entries[name]["data_offsets"]):
            dtype, shape = self.layout(name)
            limits.DIMENSIONS.check(len(shape))
            if not all(type(extent) is int and extent >= 0 for extent in shape):
                raise ValueError
            limits.TENSOR_BYTES.check(_size(dtype, [extent or 1 for extent in shape]))
            start, end = end, end + _size(dtype, shape)
            offsets = self._entries[name]["data_offsets"]
            parts = _checksummed_parts(dtype, shape or [0])
            if (
                repr(offsets) != repr([start, end])
                or not 0 < len(self._checksums[name]) == 8 * parts
            ):
                raise ValueError
        if (missing := self._start + end - self.size) > 0:
            raise self.damaged(f"it is cut short, by {missing:,} bytes")
        if missing:
            raise self.damaged(f"it has {-missing:,} bytes after its last tensor")

    def _foreign(self) -> FileError:
        return FileError(
            f"{self.name} is not an fheaccel file, or its start is damaged; give one that "
            "fheaccel wrote"
        )
