"""The library's objects as JSON and tensors, for files and for other ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from fheaccel._native import Poly, Ring
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.client import Client, EncryptedBatch
from fheaccel.api.gsw import GswCiphertext
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.program import Program
from fheaccel.api.secret import PublicKey, SecretKey
from fheaccel.api.snapshot import Snapshot
from fheaccel.api.spec import Spec
from fheaccel.circuits.correlation import Skew
from fheaccel.compiler import graph, matrix, placement
from fheaccel.compiler.token_input import TokenInput
from fheaccel.core import container, devices, keys
from fheaccel.core.arrays import Array
from fheaccel.core.chain import Basis, Chain, Level, PrefixChain, SplitChain
from fheaccel.core.errors import FheError, InputError
from fheaccel.core.params import Params
from fheaccel.schemes.evaluation.evaluator import Value

_PUBLIC = (
    *(Params, SecretKey, PublicKey, EvaluationKeys, Ciphertext, GswCiphertext),
    *(Program, Spec, Client, EncryptedBatch),
)
# The only classes that a file can name. Their names and fields are part of the format.
_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *filter(dataclasses.is_dataclass, _PUBLIC),
        *(Chain, PrefixChain, SplitChain),
        *(Level, Value, keys.KeyShape, matrix.Factor, matrix.FactoredMatrix),
        *(matrix.RowMatrix, matrix.Interleaved, Skew, TokenInput, Snapshot),
        *(graph.Graph, graph.Node, graph.Port, *graph.Operation.__args__),
        *(placement.Placement, placement.Step),
    )
}


Encoded: TypeAlias = tuple[dict[str, Any], dict[str, container.Tensor]]


class Source(Protocol):
    contents: Any

    def tensor(self, name: str, rows: list[int] | None = None) -> Array: ...
    def damaged(self, cause: str) -> FheError: ...


def holds_secret(obj: Any) -> bool:
    return isinstance(obj, SecretKey | Client)


def encode(obj: Any, verb: str) -> Encoded:
    if not isinstance(obj, (*_PUBLIC, Snapshot)):
        names = ", ".join(kind.__name__ for kind in _PUBLIC)
        raise InputError(f"cannot {verb} {type(obj).__name__}; {verb} takes one of {names}")
    params = (
        obj if isinstance(obj, Params) else (obj.spec if isinstance(obj, Client) else obj).params
    )
    writer = _Writer(params)
    contents = {
        "kind": type(obj).__name__,
        "fingerprint": params._fingerprint,
        "params": writer.record(params),
        "object": writer.encode(obj),
    }
    return contents, writer.tensors


def decode(source: Source) -> Any:
    try:
        decoded = _Reader(source).decode(source.contents["object"])
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise source.damaged(f"its contents are malformed ({error})") from error
    if not isinstance(decoded, (*_PUBLIC, Snapshot)):
        raise source.damaged("it holds nothing that can be loaded")
    return decoded


def _stored_fields(record: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(record) if f.metadata.get("stored", True)]


class _Writer:
    """To JSON: sequences are lists, and everything else but plain values has a "type"."""

    def __init__(self, params: Params) -> None:
        self.tensors: dict[str, container.Tensor] = {}
        self._params = params
        self._arrays: dict[int, Any] = {}

    def encode(self, obj: Any) -> Any:
        match obj:
            case np.generic():
                return self.encode(obj.item())
            case None | bool() | int() | float() | str():
                return obj
            case list() | tuple():
                return [self.encode(item) for item in obj]
            case dict():
                return {"type": "map", "items": {k: self.encode(v) for k, v in obj.items()}}
            case complex():
                return {"type": "complex", "parts": [obj.real, obj.imag]}
            case np.ndarray():
                return self._array(obj)
            case Poly():
                return self._poly(tuple(obj.basis), lambda: obj)
            case Params():
                return {"type": "params"}
            case keys.SwitchKey(shape, seed, body):
                bodies = [
                    self._poly(shape.basis, partial(body, d, shape.basis)) for d in shape.digits
                ]
                return {"type": "key", "shape": self.encode(shape), "seed": seed.hex(), "b": bodies}
            case SecretKey():
                coefficients = self.encode(obj._secret.coefficients)
                return {"type": "secret", "id": obj._secret_id, "coefficients": coefficients}
            case Client():
                return {
                    "type": "client",
                    "spec": self.encode(obj.spec),
                    "key": self.encode(obj._key),
                }
            case Ciphertext():
                return self.record(obj._whole())
        return self.record(obj)

    def record(self, obj: Any) -> Any:
        fields = {name.lstrip("_"): getattr(obj, name) for name in _stored_fields(obj)}
        assert type(obj) is _RECORDS[type(obj).__name__]
        return {
            "type": type(obj).__name__,
            "fields": {k: self.encode(v) for k, v in fields.items()},
        }

    def _array(self, array: Array) -> Any:
        # A program's steps share their weights with its graph.
        if id(array) not in self._arrays:
            if np.iscomplexobj(array):
                stored, kind = np.stack([array.real, array.imag]), "complex-array"
            else:
                stored, kind = array, "array"
            is_wide = stored.dtype.kind == "f" and stored.dtype != np.float32
            dtype = "float64" if is_wide else stored.dtype.name
            name = self._tensor(dtype, stored.shape, lambda: stored)
            self._arrays[id(array)] = array, {"type": kind, "tensor": name}
        return self._arrays[id(array)][1]

    def _poly(self, basis: tuple[int, ...], get: Callable[[], Poly]) -> Any:
        shape = (len(basis), 1 << self._params.log_n)
        name = self._tensor("uint32", shape, lambda: get().residues())
        return {"type": "poly", "basis": basis, "tensor": name}

    def _tensor(self, dtype: str, shape: tuple[int, ...], make: Callable[[], Array]) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = container.Tensor(dtype, shape, make)
        return name


class _Reader:
    def __init__(self, file: Source) -> None:
        self._file = file
        self._arrays: dict[str, Array] = {}
        self._params: Params = self.decode(file.contents["params"])
        if self._params._fingerprint != file.contents["fingerprint"]:
            raise file.damaged("its parameters do not match their fingerprint")
        self._ring: Ring = devices.host_ring(self._params._chain)

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        match node["type"]:
            case "map":
                return {name: self.decode(item) for name, item in node["items"].items()}
            case "complex":
                return complex(*node["parts"])
            case "array":
                return self._array(node["tensor"])
            case "complex-array":
                real, imaginary = self._array(node["tensor"])
                return real + 1j * imaginary
            case "poly":
                return self._poly(node, node["basis"])
            case "params":
                return self._params
            case "key":
                shape = self.decode(node["shape"])
                bodies = dict(zip(shape.digits, node["b"], strict=True))
                seed = bytes.fromhex(node["seed"])
                is_on_disk = isinstance(self._file, container.Reader)
                return keys.SwitchKey(
                    shape, seed, lambda d, basis: self._poly(bodies[d], basis), is_on_disk
                )
            case "secret":
                coefficients = self.decode(node["coefficients"])
                return SecretKey._restore(self._params, node["id"], coefficients)
            case "client":
                return Client._restore(self.decode(node["spec"]), self.decode(node["key"]))
        record = _RECORDS[node["type"]]
        fields = node["fields"]
        return record(**{n: self.decode(fields[n.lstrip("_")]) for n in _stored_fields(record)})

    def _array(self, name: str) -> Array:
        if name not in self._arrays:
            self._arrays[name] = self._file.tensor(name)
        return self._arrays[name]

    def _poly(self, node: Any, basis: Basis) -> Poly:
        try:
            rows = [node["basis"].index(prime) for prime in basis]
            return Poly(self._ring, basis, self._file.tensor(node["tensor"], rows))
        except (ValueError, TypeError) as error:
            raise self._file.damaged(
                f"tensor {node['tensor']} is no polynomial ({error})"
            ) from error
