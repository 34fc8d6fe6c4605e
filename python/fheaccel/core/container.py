"""Safetensors files with a version and checksums: written atomically, read a tensor at a time."""

from __future__ import annotations

import json
import math
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from fheaccel.core.arrays import Array
from fheaccel.core.errors import FileError
from fheaccel.core.paths import replacing

FORMAT_VERSION = 1
_DTYPES = {
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "uint32": "U32",
    "float32": "F32",
    "float64": "F64",
}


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


def _header(contents: str, tensors: Mapping[str, Tensor], checksums: Mapping[str, str]) -> bytes:
    metadata = {
        "format": "fheaccel",
        "version": str(FORMAT_VERSION),
        "contents": contents,
        "contents_checksum": _checksum(contents.encode()),
        "checksums": json.dumps(checksums),
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
        entry = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
        header[name] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write(path: Path, contents: Any, tensors: Mapping[str, Tensor], private: bool) -> None:
    """The library's own writer wants every tensor in memory at once, so this one streams."""
    text = json.dumps(contents)
    # The widest first, which keeps every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize))
    checksums = {
        n: _checksum(b"") * _checksummed_parts(t.dtype, t.shape) for n, t in tensors.items()
    }
    with replacing(path, private) as file:
        file.seek(len(_header(text, tensors, checksums)))
        for name, tensor in tensors.items():
            array = np.ascontiguousarray(tensor.make(), tensor.dtype)
            parts = array.reshape(_checksummed_parts(tensor.dtype, tensor.shape), -1)
            checksums[name] = "".join(map(_checksum, parts))
            file.write(array.data)
        file.seek(0)
        file.write(_header(text, tensors, checksums))


class Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FileError(f"cannot read {path}: there is no such file; check the path")
        try:
            # The library checks the layout. It would also map the file, and the process would
            # crash if that shrank before a key's first use, so tensors are read through this.
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            safe_open(path, framework="numpy")
            (size,) = struct.unpack("<Q", os.pread(self._descriptor, 8, 0))
            self._header, self._start = json.loads(os.pread(self._descriptor, size, 8)), 8 + size
        except OSError as error:
            raise FileError(f"cannot read {path}: {error}; check its permissions") from error
        except SafetensorError as error:
            raise self.damaged(f"it is cut short, or not a safetensors file ({error})") from error
        metadata = self._header.get("__metadata__") or {}
        if metadata.get("format") != "fheaccel":
            raise FileError(f"{path} is not an fheaccel file; load only what fheaccel.save wrote")
        if metadata.get("version") != str(FORMAT_VERSION):
            raise FileError(
                f"{path} has format version {metadata.get('version')}, and this release reads "
                f"{FORMAT_VERSION}; upgrade fheaccel"
            )
        try:
            if _checksum(metadata["contents"].encode()) != metadata["contents_checksum"]:
                raise self.damaged("its description fails its checksum")
            self.contents = json.loads(metadata["contents"])
            self._checksums = dict(json.loads(metadata["checksums"]))
        except (KeyError, ValueError, TypeError) as error:
            raise self.damaged("its description is malformed") from error

    def tensor(self, name: str, rows: list[int] | None = None) -> Array:
        """All of it, or some limbs of a polynomial."""
        try:
            entry, checksums = self._header[name], self._checksums[name]
            dtype, shape = {v: k for k, v in _DTYPES.items()}[entry["dtype"]], entry["shape"]
            count = _checksummed_parts(dtype, shape)
            wanted = range(count) if rows is None else rows
            parts = np.zeros((len(wanted), math.prod(shape) // count), dtype)
            for index, part in zip(wanted, parts, strict=True):
                start = self._start + entry["data_offsets"][0] + index * part.nbytes
                os.preadv(self._descriptor, [part.data], start)
                if _checksum(part) != checksums[8 * index : 8 * index + 8]:
                    raise self.damaged(f"tensor {name} fails its checksum")
        except (KeyError, OSError, ZeroDivisionError) as error:
            raise self.damaged(f"tensor {name} cannot be read") from error
        return parts.reshape(shape) if rows is None else parts

    def damaged(self, cause: str) -> FileError:
        return FileError(f"{self.path} is damaged: {cause}; copy or save it again")
